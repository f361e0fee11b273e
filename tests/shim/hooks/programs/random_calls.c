/* Takes and frees memory in every way, at random, from several threads of several processes.
 *
 *     random_calls SEED PROCESSES THREADS ROUNDS STEPS FOLDER [code]
 *
 * What a thread does depends only on the seed and on the results it gets. It writes each result, and each
 * word that it reads back, to FOLDER/<its number>. After each round, and again when all is freed, no call is
 * in flight: the program prints a line and waits for one. With `code` it loads modules too. */
#include <cuda.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB (UINT64_C(1) << 20)
#define MUST(call) must(call, #call)

enum { SLOTS = 12, MAX_THREADS = 16 };
enum kind {
    BLOCK,
    PITCHED,
    MANAGED,
    ORDERED,
    OWN_POOL,
    SHAREABLE,
    VIRTUAL,
    ARRAY,
    MIPMAP,
    NODE,
    CAPTURED,
    CODE
};

static const char *const NAMES[] = {"block",   "pitched", "managed", "ordered", "own_pool", "shareable",
                                    "virtual", "array",   "mipmap",  "node",    "captured", "code"};

struct slot {
    bool live;
    enum kind kind;
    uint64_t bytes, pattern;
    CUdeviceptr address; /* 0 where there is nothing to read */
    CUmemGenericAllocationHandle handle;
    void *object;
};

struct worker {
    unsigned number;
    uint64_t random;
    FILE *log;
    CUstream streams[2];
    CUmemoryPool pools[2]; /* for OWN_POOL and SHAREABLE */
    struct slot slots[SLOTS];
};

static const CUmemLocation GPU = {.type = CU_MEM_LOCATION_TYPE_DEVICE};
static unsigned rounds, steps, kinds;
static pthread_barrier_t *everyone;
static CUcontext context;

static void must(CUresult result, const char *call) {
    if (result != CUDA_SUCCESS) {
        printf("%s gave %d\n", call, result);
        fflush(stdout);
        _exit(1);
    }
}

static uint64_t below(struct worker *worker, uint64_t bound) {
    worker->random = worker->random * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (worker->random >> 24) % bound;
}

static CUstream any_stream(struct worker *worker) {
    return worker->streams[below(worker, 2)];
}

/* Taking */

static CUmemoryPool new_pool(struct worker *worker, bool shareable) {
    CUmemPoolProps props = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = GPU};
    props.handleTypes = shareable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE;
    CUmemoryPool pool;
    cuuint64_t threshold = below(worker, 2) ? UINT64_MAX : 64 * MIB;
    MUST(cuMemPoolCreate(&pool, &props));
    MUST(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold));
    return pool;
}

static CUresult take_virtual(struct worker *worker, struct slot *slot) {
    CUmemAllocationProp props = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = GPU};
    slot->bytes = (slot->bytes / (2 * MIB) + 1) * 2 * MIB;
    CUresult result = cuMemCreate(&slot->handle, slot->bytes, &props, 0);
    if (result != CUDA_SUCCESS)
        return result;
    MUST(cuMemAddressReserve(&slot->address, slot->bytes, 0, 0, 0));
    MUST(cuMemMap(slot->address, slot->bytes, 0, slot->handle, 0));
    MUST(cuMemSetAccess(slot->address, slot->bytes,
                        &(CUmemAccessDesc){GPU, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
    if (below(worker, 2)) {
        MUST(cuMemRelease(slot->handle));
        slot->handle = 0;
        if (below(worker, 2))
            MUST(cuMemRetainAllocationHandle(&slot->handle, (void *)slot->address));
    }
    return CUDA_SUCCESS;
}

static CUresult take_in_graph(struct slot *slot, CUstream stream) {
    CUgraph graph;
    CUgraphExec executable;
    if (slot->kind == CAPTURED) {
        MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
        MUST(cuMemAllocAsync(&slot->address, slot->bytes, stream));
        MUST(cuStreamEndCapture(stream, &graph));
    } else {
        CUgraphNode node;
        CUDA_MEM_ALLOC_NODE_PARAMS params = {.bytesize = slot->bytes};
        params.poolProps = (CUmemPoolProps){.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = GPU};
        MUST(cuGraphCreate(&graph, 0));
        MUST(cuGraphAddMemAllocNode(&node, graph, NULL, 0, &params));
        slot->address = params.dptr;
    }
    MUST(cuGraphInstantiate(&executable, graph, 0));
    CUresult result = cuGraphLaunch(executable, stream);
    MUST(cuStreamSynchronize(stream));
    MUST(cuGraphExecDestroy(executable));
    MUST(cuGraphDestroy(graph));
    return result;
}

static CUresult take(struct worker *worker, struct slot *slot, CUstream stream) {
    size_t pitch, rows = slot->bytes / 16000 + 1;
    CUDA_ARRAY3D_DESCRIPTOR shape = {1000, rows, 0, CU_AD_FORMAT_FLOAT, 4, 0};
    switch (slot->kind) {
    case BLOCK:
        return cuMemAlloc(&slot->address, slot->bytes);
    case PITCHED:
        return cuMemAllocPitch(&slot->address, &pitch, 16000, rows, 4);
    case MANAGED:
        return cuMemAllocManaged(&slot->address, slot->bytes, CU_MEM_ATTACH_GLOBAL);
    case ORDERED:
        return cuMemAllocAsync(&slot->address, slot->bytes, stream);
    case OWN_POOL:
    case SHAREABLE:
        return cuMemAllocFromPoolAsync(&slot->address, slot->bytes, worker->pools[slot->kind == SHAREABLE],
                                       stream);
    case VIRTUAL:
        return take_virtual(worker, slot);
    case ARRAY:
        return cuArray3DCreate((CUarray *)&slot->object, &shape);
    case MIPMAP:
        return cuMipmappedArrayCreate((CUmipmappedArray *)&slot->object, &shape, 3);
    case CODE:
        return cuModuleLoadData((CUmodule *)&slot->object, "image");
    default:
        return take_in_graph(slot, stream);
    }
}

static void fill(struct worker *worker, struct slot *slot) {
    *slot = (struct slot){.kind = (enum kind)below(worker, kinds + 2) % kinds};
    slot->bytes = 16 + 8 * below(worker, (below(worker, 3) ? 128 * MIB : MIB) / 8);
    slot->pattern = below(worker, UINT64_C(1) << 40);
    CUstream stream = any_stream(worker);
    CUresult result = take(worker, slot, stream);
    fprintf(worker->log, "take %s %d\n", NAMES[slot->kind], result);
    slot->live = result == CUDA_SUCCESS;
    if (slot->live && slot->address) {
        MUST(cuMemcpyHtoDAsync(slot->address, &slot->pattern, 8, stream));
        MUST(cuMemcpyHtoDAsync(slot->address + slot->bytes - 8, &slot->pattern, 8, stream));
        MUST(cuStreamSynchronize(stream));
    }
}

/* Freeing */

static CUresult release(struct worker *worker, struct slot *slot) {
    switch (slot->kind) {
    case VIRTUAL:
        MUST(cuMemUnmap(slot->address, slot->bytes));
        MUST(cuMemAddressFree(slot->address, slot->bytes));
        return slot->handle ? cuMemRelease(slot->handle) : CUDA_SUCCESS;
    case ARRAY:
        return cuArrayDestroy(slot->object);
    case MIPMAP:
        return cuMipmappedArrayDestroy(slot->object);
    case CODE:
        return cuModuleUnload(slot->object);
    case MANAGED:
    case PITCHED:
        return cuMemFree(slot->address);
    default:
        return below(worker, 2) ? cuMemFree(slot->address)
                                : cuMemFreeAsync(slot->address, any_stream(worker));
    }
}

static void empty(struct worker *worker, struct slot *slot) {
    if (slot->address) {
        uint64_t first, last;
        CUstream stream = any_stream(worker);
        MUST(cuMemcpyDtoHAsync(&first, slot->address, 8, stream));
        MUST(cuMemcpyDtoHAsync(&last, slot->address + slot->bytes - 8, 8, stream));
        MUST(cuStreamSynchronize(stream));
        fprintf(worker->log, "read %" PRIx64 " %" PRIx64 " %" PRIx64 "\n", slot->pattern, first, last);
        if (below(worker, 8) == 0)
            fprintf(worker->log, "wild %s %d\n", NAMES[slot->kind], cuMemFree(slot->address + 8));
    }
    fprintf(worker->log, "free %s %d\n", NAMES[slot->kind], release(worker, slot));
    slot->live = false;
}

static void tidy(struct worker *worker) {
    size_t free_bytes, total_bytes;
    unsigned which = (unsigned)below(worker, 2);
    switch (below(worker, 4)) {
    case 0:
        MUST(cuMemPoolTrimTo(worker->pools[which], below(worker, 128 * MIB)));
        break;
    case 1:
        MUST(cuDeviceGraphMemTrim(0));
        break;
    case 2:
        MUST(cuMemPoolDestroy(worker->pools[which])); /* with its allocations still live */
        worker->pools[which] = new_pool(worker, which);
        break;
    default:
        MUST(cuMemGetInfo(&free_bytes, &total_bytes));
    }
}

/* Running */

static void rest(const struct worker *worker) {
    pthread_barrier_wait(everyone);
    if (worker->number == 0) {
        puts("quiet");
        fflush(stdout);
        if (getchar() == EOF)
            _exit(1);
    }
    pthread_barrier_wait(everyone);
}

static void *work(void *argument) {
    struct worker *worker = argument;
    MUST(cuCtxSetCurrent(context));
    for (unsigned which = 0; which < 2; which++) {
        MUST(cuStreamCreate(&worker->streams[which], CU_STREAM_NON_BLOCKING));
        worker->pools[which] = new_pool(worker, which);
    }
    pthread_barrier_wait(everyone); /* or a late process would find no room for its context */
    for (unsigned round = 0; round < rounds; round++) {
        for (unsigned step = 0; step < steps; step++) {
            struct slot *slot = &worker->slots[below(worker, SLOTS)];
            if (below(worker, 8) == 0)
                tidy(worker);
            else if (slot->live)
                empty(worker, slot);
            else
                fill(worker, slot);
        }
        rest(worker);
    }
    for (unsigned index = 0; index < SLOTS; index++)
        if (worker->slots[index].live)
            empty(worker, &worker->slots[index]);
    pthread_barrier_wait(everyone);
    MUST(cuCtxSynchronize());
    MUST(cuMemPoolDestroy(worker->pools[0]));
    MUST(cuMemPoolDestroy(worker->pools[1]));
    MUST(cuDeviceGraphMemTrim(0));
    fclose(worker->log);
    rest(worker);
    return NULL;
}

static void run_process(uint64_t seed, unsigned first, unsigned threads, const char *folder) {
    static struct worker workers[MAX_THREADS];
    pthread_t ids[MAX_THREADS];
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&context, 0));
    for (unsigned index = 0; index < threads; index++) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%u", folder, first + index);
        workers[index] = (struct worker){.number = first + index, .log = fopen(path, "w")};
        workers[index].random = (seed * 1000 + first + index) * UINT64_C(0x9e3779b97f4a7c15);
        if (!workers[index].log || pthread_create(&ids[index], NULL, work, &workers[index]))
            _exit(1);
    }
    for (unsigned index = 0; index < threads; index++)
        pthread_join(ids[index], NULL);
}

int main(int count, char **words) {
    if (count < 7 || atoi(words[3]) > MAX_THREADS)
        return 2;
    unsigned processes = (unsigned)atoi(words[2]), threads = (unsigned)atoi(words[3]);
    rounds = (unsigned)atoi(words[4]);
    steps = (unsigned)atoi(words[5]);
    kinds = count > 7 ? CODE + 1 : CODE;

    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    everyone = mmap(NULL, sizeof *everyone, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrier_init(everyone, &shared, processes * threads);

    unsigned process = processes - 1;
    while (process && fork())
        process--;
    run_process((uint64_t)atoll(words[1]), process * threads, threads, words[6]);
    int failed = 0;
    for (int status; wait(&status) > 0;)
        failed |= status;
    return failed != 0;
}
