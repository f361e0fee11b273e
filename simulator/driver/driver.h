/* The simulated libcuda.so.1: one process's side of the machine.
 *
 * entries.py wraps each function that is defined with an API macro in the exported one, which applies
 * faults, checks for cuInit and takes the process's one lock. Device addresses are only numbers, in a
 * range that the host does not use. The bytes behind them are sparse files (memory.c).
 */
#pragma once

#define __CUDA_API_VERSION_INTERNAL /* declares every version of a function under its own name */
#include <cuda.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "card/state.h"
#include "entries.h"

#define API(symbol) CUresult sim_##symbol          /* after cuInit, under the lock */
#define API_UNLOCKED(symbol) CUresult sim_##symbol /* after cuInit */
#define API_ANYTIME(symbol) CUresult sim_##symbol
#define API_CHECKPOINT(symbol) CUresult sim_##symbol /* after cuInit, also while the process is locked */
#define API_ALIAS(symbol, same_as)                   /* another version with the same arguments and meaning */

#define TRY(call)                                                                                            \
    do {                                                                                                     \
        CUresult failure = (call);                                                                           \
        if (failure)                                                                                         \
            return failure;                                                                                  \
    } while (0)
#define REQUIRE(condition) TRY((condition) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE)
#define ANSWER(output, value) ((output) ? (*(output) = (value), CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE)
#define OPTIONAL(output, value) ((void)((output) && (*(output) = (value), 1)))
#define UNUSED __attribute__((unused))
#define SWITCH(name) machine_switch(driver.machine, SWITCH_##name)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define PAGE_BYTES ((size_t)2 * MIB)
#define MAX_BYTES ((size_t)1 << 46) /* more is out of memory, which keeps sums from overflowing */
#define BLOCKS_START 0x300000000000ULL
#define RANGES_START 0x380000000000ULL
#define RANGES_END 0x500000000000ULL

enum { MULTIPROCESSORS = 64, THREADS_PER_MULTIPROCESSOR = 2048, SMALL_CLASSES = 12, MAX_NESTING = 256 };

static inline size_t round_up(size_t bytes, size_t step) {
    return (bytes + step - 1) / step * step;
}

/* entry.c */
enum gate { GATE_OPEN, GATE_CLOSING, GATE_CLOSED }; /* new calls sleep unless it is open */
struct driver {
    struct machine *_Atomic machine;
    atomic_bool ready;
    uint64_t process;
    unsigned forks;
    int device_count, cards[MAX_GPUS]; /* by ordinal */
    atomic_int unsettled;              /* queued work, captures, and pools that may release memory */
    _Atomic uint32_t gate;
    atomic_int unfinished; /* calls that wait inside the driver without its lock */
};
extern struct driver driver;

struct thread {
    struct CUctx_st *context;
    bool per_thread_stream; /* this call came through a _ptsz symbol */
    int lane;               /* from 1; 0 until it has one */
    CUstreamCaptureMode capture_mode;
    int depth;
    struct CUctx_st *beneath[MAX_NESTING];
};
extern _Thread_local struct thread thread;

void driver_lock(void);
bool driver_try_lock(void);
void driver_unlock(void);
void driver_wait(void); /* for driver_wake, without the lock meanwhile */
void driver_wake(void);
void driver_open_gate(void);
/* A detached thread that takes no signals. */
bool driver_start_thread(void *(*run)(void *));
/* calloc. The process ends if there is no memory for the simulator's own records. */
void *zeroed(size_t size);
void *resized(void *array, size_t count, size_t size);
#define APPEND(array, count, value)                                                                          \
    ((array) = resized(array, (count) + 1, sizeof *(array)), (array)[(count)++] = (value))

/* checkpoint.c */
void checkpoint_count_call(const char *symbol);
/* Starts the driver's idle thread if need be. Returns its id, or 0. */
pid_t checkpoint_thread(void);

/* image.c: the bytes of a checkpointed process, in its anonymous memory. */
/* Moves them out of the cards' files. The image takes at least `min_bytes`. */
CUresult image_save(size_t min_bytes);
CUresult image_restore(void);
size_t image_bytes(void);

/* handles.c */
enum handle_kind {
    HANDLE_CONTEXT,
    HANDLE_GREEN,
    HANDLE_RESOURCES,
    HANDLE_STREAM,
    HANDLE_EVENT,
    HANDLE_POOL,
    HANDLE_PHYSICAL,
    HANDLE_ARRAY,
    HANDLE_MIPMAP,
    HANDLE_MODULE,
    HANDLE_LIBRARY,
    HANDLE_FUNCTION,
    HANDLE_KERNEL,
    HANDLE_GRAPH,
    HANDLE_NODE,
    HANDLE_EXECUTABLE,
    HANDLE_USER_OBJECT,
};
void handle_add(void *handle, enum handle_kind kind);
/* `destroy` is called if the context ends first, and must remove the handle. */
void handle_add_to(CUcontext context, void *handle, enum handle_kind kind, void (*destroy)(void *));
void handle_remove(void *handle);
bool handle_is(const void *handle, enum handle_kind kind);
void handles_end(CUcontext context);
#define CHECK_HANDLE(handle, kind) TRY(handle_is(handle, kind) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE)

/* devices.c */
CUresult devices_choose(void);
/* Whether this process may have another context on the card. */
CUresult card_admits_context(int card);
CUresult device_check(CUdevice device);
/* -1 if this process cannot see the card. */
CUdevice device_of_card(int card);
/* The card of a location, or HOST. */
CUresult card_of_location(const CUmemLocation *location, int *card);
CUmemLocation location_of_card(int card);
static inline struct account *own_account(int card) {
    return &driver.machine->state->accounts[card][index_of(driver.process)];
}

/* Who may touch memory: a bit for each card, and one for the host. */
struct access {
    uint32_t read, write;
};
static inline uint32_t access_bit(int card) {
    return 1U << (card + 1);
}
CUresult access_apply(struct access *access, int home, const CUmemAccessDesc *changes, size_t count);
CUmemAccess_flags access_flags(struct access access, int card);

/* contexts.c */
struct CUctx_st {
    atomic_bool alive;
    _Atomic CUresult fault; /* sticky, as after a bad address in a kernel */
    CUdevice device;
    int card;
    unsigned flags, retains, attachments;
    uint64_t id;
    CUcontext owner; /* of its memory: itself, or for a green context the primary one */
    CUcontext next;  /* none is ever freed, since other threads may still have it current */
    CUgreenCtx green;
    struct memory *memory;
    CUstream legacy_stream;
    uint32_t peers;
    size_t limits[CU_LIMIT_MAX];
    CUfunc_cache cache_config;
    struct block *open_pages[LANES + 1][SMALL_CLASSES];
};
static inline CUresult context_check(CUcontext context) {
    if (!context)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (!context->alive)
        return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    return SWITCH(LOST_GPU) == context->card ? CUDA_ERROR_UNKNOWN : context->fault;
}
/* Declares `name` as the usable context that this thread has current. */
#define CURRENT_CONTEXT(name)                                                                                \
    CUcontext name = thread.context;                                                                         \
    TRY(context_check(name))
/* Checks a context that was passed in, where NULL means the current one. */
CUresult context_named(CUcontext *context);
CUcontext context_new(CUdevice device);
CUresult context_start(CUcontext context, size_t bytes);
void context_end(CUcontext context);
CUresult context_set_limit(CUcontext context, CUlimit limit, size_t value);
bool contexts_reach_peers(void);

/* memory.c: a charge on a card, and bytes that come into being when they are written. */
struct memory {
    int card;
    size_t charged; /* by this process; an importer's is 0 */
    uint64_t serial;
    uint64_t object; /* once it is shared */
    struct holder *holder;
    unsigned forks; /* of this process when it was imported */
    bool is_import, written, released;
    bool is_managed; /* so NVML leaves it out of the process's figure */
    uint8_t blank;   /* what an unwritten byte reads as */
    int references;
    bool is_pooled; /* a pool's, or the reserve for graphs */
    struct memory *next, **link;
};
extern struct memory *all_memory;
CUresult memory_create(struct memory **memory, int card, size_t bytes);
CUresult memory_resize(struct memory *memory, size_t bytes);
CUresult memory_share(struct memory *memory, enum object_kind kind);
CUresult memory_import(struct memory **memory, uint64_t object, uint8_t blank);
void memory_count_import(struct memory *memory, size_t bytes);
/* Gives it back to the card at once. Queued work that still refers to it will fault. */
void memory_release(struct memory *memory);
void memory_unreference(struct memory *memory);
/* Lets the host touch the first `bytes`, at the address returned, until munmap. Returns 0 if it cannot. */
CUdeviceptr memory_map(struct memory *memory, size_t bytes);
/* The file of its bytes, or -1. */
int memory_open(struct memory *memory, bool writing);
/* Removes that file, so that every byte is blank again. */
void memory_erase(struct memory *memory);
void memory_discard(struct memory *memory, size_t offset, size_t bytes);

/* A position in simulated memory, or with no memory a host address. */
struct place {
    struct memory *memory;
    uint64_t offset;
};
CUresult memory_copy(struct place to, struct place from, size_t bytes);
CUresult memory_fill(struct place to, size_t bytes, uint32_t pattern);

/* regions.c: what each address in use is. */
enum region_kind {
    REGION_BLOCK,
    REGION_POOLED,
    REGION_MAPPING,
    REGION_GRAPH,
    REGION_GLOBAL,
    REGION_IPC,
    REGION_MANAGED,
    REGION_PINNED,
    REGION_REGISTERED,
};
struct region {
    CUdeviceptr start;
    size_t size;
    enum region_kind kind;
    int card;
    CUcontext context;  /* it ends with this, if any */
    struct place place; /* of its start */
    uint64_t id;
    unsigned flags;
    struct access access; /* of mappings and graph allocations */
    void *owner;          /* the pool, physical handle or graph allocation */
};
bool region_is_managed(const struct region *region);
/* Whether the host can touch it at its device address. */
bool region_reaches_host(const struct region *region);
struct region *region_add(struct region region);
void region_remove(struct region *region);
/* The region that holds the address, or NULL. A block's lasts until the next call. */
struct region *region_at(CUdeviceptr address);
struct region *region_overlapping(CUdeviceptr start, size_t size);
void regions_end(CUcontext context);
/* Whether a card has access to a mapping or a pool of another. */
bool regions_reach_peers(void);
/* Takes device addresses, at `wanted` if it can. Returns 0 if there are none. */
CUdeviceptr range_take(size_t size, size_t alignment, CUdeviceptr wanted);
void range_return(CUdeviceptr start);

/* blocks.c */
bool block_describe(CUdeviceptr address, struct region *region);
void blocks_end(CUcontext context);

/* host.c */
void host_region_free(struct region *region);

/* narrow.c */
void narrow_region_free(struct region *region);

/* ipc.c */
void ipc_region_close(struct region *region);

/* streams.c: work waits in its stream until something waits for it. */
struct mark {
    CUstream stream; /* NULL: nothing to wait for */
    uint64_t serial;
};
struct work {
    struct work *next;
    uint64_t serial;
    CUresult (*run)(struct work *work);
    struct place to, from;
    size_t bytes;
    uint32_t pattern;
    struct mark awaited;
    void (*function)(void);
    void *argument;
    void *owned; /* freed with the work */
};
struct CUstream_st {
    CUcontext context;
    unsigned flags;
    int priority;
    uint64_t id;
    uint64_t thread; /* whose own default stream it is, or 0 */
    bool destroyed, running, polled;
    struct work *first, *last;
    int queued;
    struct capture *capture;
    CUgraphNode *dependencies; /* of the next captured node */
    size_t dependency_count;
    CUstream next;
};
extern CUstream all_streams;
CUstream stream_new(CUcontext context, unsigned flags);
CUresult stream_create(CUstream *created, CUcontext context, unsigned flags, int priority);
/* Turns a handle, perhaps of a default stream, into a stream of a usable context. */
CUresult stream_find(CUstream *stream);
/* The same, for a stream that is about to get work. */
CUresult stream_use(CUstream *stream);
struct mark stream_queue(CUstream stream, struct work work);
struct mark stream_mark(CUstream stream);
void stream_await(CUstream stream, struct mark mark);
bool mark_passed(struct mark mark);
void mark_reach(struct mark mark);
/* The first poll of unfinished work says so, and the next finishes it. */
CUresult mark_poll(struct mark mark, bool *polled);
CUresult stream_finish(CUstream stream);
void streams_finish(CUcontext context);
/* Also for the contexts that have peer access to its card. */
void streams_finish_with_peers(CUcontext context);
void streams_end(CUcontext context);
/* Queues what a graph node would do, or adds the node if the stream is being captured. */
CUresult stream_submit(CUstream stream, CUgraphNodeParams *node);

/* host_functions.c */
CUresult queue_host_function(CUstream stream, CUhostFn function, void *argument);

/* events.c */
struct CUevent_st {
    CUcontext context;
    unsigned flags;
    bool recorded, polled;
    struct mark mark;
    int64_t at_us;
    uint64_t capture_id; /* if it was last recorded in a capture */
    CUgraphNode *dependencies;
    size_t dependency_count;
};
CUresult event_record(CUevent event, CUstream stream);

/* copies.c */
enum { COPY_BETWEEN_PEERS = 1 }; /* in a copy node's flags: each side is reached through its own card */
CUresult queue_copy(CUstream stream, const CUDA_MEMCPY_NODE_PARAMS *copy);
CUresult queue_fill(CUstream stream, const CUDA_MEMSET_NODE_PARAMS_v2 *fill);

/* vmm.c: an array that is bound to physical memory keeps it, as a mapping does. */
CUresult physical_bind(CUmemGenericAllocationHandle handle, size_t offset, size_t bytes, struct place *place);
void physical_unbind(CUmemGenericAllocationHandle handle);

/* arrays.c */
CUresult array_locate(CUarray array, size_t x_bytes, size_t y, size_t z, size_t bytes, struct place *place);

/* pools.c */
struct access pool_access(CUmemoryPool pool);
/* Fails loudly if the memory is imported and the exporter has not made it, or has freed it. */
CUresult pool_check_touch(const struct region *region);
/* Frees in the stream's order, or with no stream at once. */
void pool_free(struct region *region, CUstream stream);
/* What happens at a synchronisation: finished frees are retired, and pools release what they may. */
void pools_settle(void);
/* Releases what this process's pools have idle on the card. Returns whether there was any. */
bool pools_yield(int card);
/* A card's first graph allocation takes as much address space as an uncapped pool, for good. */
CUresult pools_take_graph_window(int card);

/* capture.c */
/* For a call that is unsafe during a capture: fails, and spoils it, unless the modes allow the call. */
CUresult capture_check_unsafe(void);
/* Fails, and spoils them, if any of the context's streams is being captured. */
CUresult capture_check_context(CUcontext context, bool only_blocking_streams);
CUresult capture_spoil(CUstream stream, CUresult result);
CUresult capture_add(CUstream stream, CUgraphNodeParams *node);
CUresult capture_record(CUevent event, CUstream stream);
CUresult capture_wait(CUstream stream, CUevent event);
void capture_leave(CUstream stream);

/* executables.c and graph_memory.c */
CUresult node_perform(CUstream stream, const CUgraphNodeParams *node);
void graph_region_free(struct region *region);

/* modules.c and functions.c */
struct attributes {
    uint32_t changed; /* a bit for each value that the program has set */
    int values[CU_FUNC_ATTRIBUTE_MAX];
};
struct CUfunc_st {
    CUmodule module;
    char *name;
    bool loaded;
    struct attributes attributes;
    const struct attributes *inherited; /* its kernel's, if it has one */
    CUfunction next;
};
struct CUkern_st {
    CUlibrary library;
    char *name;
    CUkernel next;
    struct attributes attributes[MAX_GPUS]; /* by ordinal */
};
/* Loads a function, or turns a library's kernel into its function in the context. */
CUresult function_find(CUcontext context, CUfunction *function);
CUresult kernel_launch(CUstream stream, CUfunction function);
