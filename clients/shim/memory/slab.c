#include "memory/slab.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/capture.h"
#include "core/charge.h"
#include "core/keeper.h"
#include "loader/driver.h"
#include "memory/pins.h"
#include "memory/unanswered.h"

DRIVER_FUNCTION_AS(cuCtxCreate_v2, CUcontext *, unsigned, CUdevice);
DRIVER_FUNCTION(cuCtxDestroy_v2);
DRIVER_FUNCTION(cuDeviceCanAccessPeer);
DRIVER_FUNCTION(cuDeviceTotalMem_v2);
DRIVER_FUNCTION(cuMemPoolDestroy);
DRIVER_FUNCTION(cuMemPoolImportFromShareableHandle);
DRIVER_FUNCTION(cuMemPoolImportPointer);
DRIVER_FUNCTION(cuMemPoolSetAccess);

enum { FREE_TRIES = 3 };

/* An imported pool may reserve twice its card's size in addresses, however small it is. The program's own
 * pools, graphs and reservations need addresses too, so slabs leave 8 of a process's 128 TiB. */
#define MAX_WINDOWS_BYTES (UINT64_C(120) << 40)

struct table slab_pages;

static pthread_mutex_t pool_calls = PTHREAD_MUTEX_INITIALIZER;
static struct slab *imported_slabs; /* under that lock too */
static _Atomic unsigned imported_count;

void pool_calls_lock(void) {
    pthread_mutex_lock(&pool_calls);
}

void pool_calls_unlock(void) {
    pthread_mutex_unlock(&pool_calls);
}

static bool has_addresses_for_another(struct gpu *gpu) {
    size_t card_bytes;
    return REAL(cuDeviceTotalMem_v2)(&card_bytes, gpu->device) == CUDA_SUCCESS &&
           2 * card_bytes * (imported_count + 1) <= MAX_WINDOWS_BYTES;
}

/* Pool memory ignores cuCtxEnablePeerAccess, and unlike a cuMemAlloc block it cannot even be copied to a
 * GPU that has no access. So every GPU in sight gets access to every slab. */
bool slab_can_serve(struct gpu *gpu) {
    for (CUdevice peer = 0; peer < gpus_count(); peer++) {
        int reaches = 0;
        if (peer != gpu->device &&
            (REAL(cuDeviceCanAccessPeer)(&reaches, peer, gpu->device) != CUDA_SUCCESS || !reaches))
            return false;
    }
    return DRIVER_HAS(cuMemPoolImportPointer) && has_addresses_for_another(gpu) && pins_have_room();
}

static CUresult set_access(struct slab *slab, CUmemAccess_flags flags) {
    CUmemAccessDesc access[WIRE_MAX_GPUS];
    size_t count = 0;
    for (CUdevice device = 0; device < gpus_count(); device++)
        if (device != slab->gpu->device || flags != CU_MEM_ACCESS_FLAGS_PROT_NONE)
            access[count++] = (CUmemAccessDesc){{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}, flags};
    return count ? REAL(cuMemPoolSetAccess)(slab->pool, access, count) : CUDA_SUCCESS;
}

static bool index_pages(struct slab *slab) {
    for (unsigned index = 0; index < slab->pages; index++) {
        CUdeviceptr address = slab->base + index * PAGE_BYTES;
        struct page *page = table_make(&slab_pages, address, sizeof *page);
        if (!page)
            return false;
        page->address = address;
        page->slab = slab;
    }
    return true;
}

static void unindex_pages(struct slab *slab) {
    for (unsigned index = 0; slab->base && index < slab->pages; index++) {
        struct page *page = page_at(slab->base + index * PAGE_BYTES);
        if (page && page->slab == slab)
            page->slab = NULL;
    }
}

/* Leaves in `slab` whatever must be undone. */
static bool import(struct slab *slab, int fd, const uint8_t *blob) {
    CUmemoryPool pool;
    CUdeviceptr base;
    CUmemPoolPtrExportData exported;
    memcpy(&exported, blob, sizeof exported);
    if (!pins_mark(fd) ||
        REAL(cuMemPoolImportFromShareableHandle)(&pool, (void *)(intptr_t)fd,
                                                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0) != CUDA_SUCCESS)
        return false;
    slab->pool = pool;
    if (!pins_close_on_exec() || set_access(slab, CU_MEM_ACCESS_FLAGS_PROT_READWRITE) != CUDA_SUCCESS ||
        REAL(cuMemPoolImportPointer)(&base, pool, &exported) != CUDA_SUCCESS)
        return false;
    slab->base = base;
    return base % PAGE_BYTES == 0 && index_pages(slab);
}

/* Whether the mapping is gone. A slab outlives its context, but freeing it may take one. */
static bool free_pointer(struct slab *slab, CUcontext *stand_in) {
    for (int tries = 0; tries < FREE_TRIES; tries++) {
        CUresult result = block_release(slab->base);
        if (result == CUDA_SUCCESS || result == CUDA_ERROR_INVALID_VALUE)
            return true;
        bool lacks_context =
            result == CUDA_ERROR_INVALID_CONTEXT || result == CUDA_ERROR_CONTEXT_IS_DESTROYED;
        if (lacks_context && !*stand_in &&
            REAL(cuCtxCreate_v2)(stand_in, 0, slab->gpu->device) != CUDA_SUCCESS)
            *stand_in = NULL;
    }
    return false;
}

static bool unimport(struct slab *slab, CUcontext *stand_in) {
    struct slab **place = &imported_slabs;
    while (*place != slab)
        place = &(*place)->next_imported;
    *place = slab->next_imported;
    imported_count--;
    unindex_pages(slab);
    if (slab->base && !free_pointer(slab, stand_in))
        return false;
    if (!slab->pool)
        return true;
    set_access(slab, CU_MEM_ACCESS_FLAGS_PROT_NONE); /* or the next pool with this handle inherits it */
    for (int tries = 0; tries < FREE_TRIES; tries++)
        if (REAL(cuMemPoolDestroy)(slab->pool) == CUDA_SUCCESS)
            return true;
    return false;
}

static void hand_back(struct slab *slab) {
    uint64_t bytes = slab->pages * PAGE_BYTES;
    struct wire_frame frame = {.kind = slab->attached ? KIND_DETACH : KIND_RETURN, .slab = slab->id};
    /* If the broker is gone then so is its holder, and this process was the last to hold the slab. */
    struct wire_frame reply = frame;
    if (!gpu_ask(slab->gpu, &reply, NULL, NEED_NOT) && !reply.kind && !slab->attached)
        unanswered_add(slab->gpu, &frame); /* but it may be only the connection that is gone */
    if (slab->attached) {
        account_note(slab->gpu, imported, -bytes);
    } else {
        account_note(slab->gpu, pooled, -bytes);
        account_refund_idle(slab->gpu, bytes);
    }
}

void slabs_release(struct slab *list) {
    if (!list)
        return;
    CUcontext stand_in = NULL;
    CUstreamCaptureMode mode = capture_relax();
    for (struct slab *slab = list, *next; slab; slab = next) {
        next = slab->next;
        pool_calls_lock();
        bool is_gone = unimport(slab, &stand_in);
        pool_calls_unlock();
        if (is_gone)
            hand_back(slab);
        else if (!slab->attached) /* the card still holds it, so it stays charged until the process ends */
            account_note(slab->gpu, idle, -(slab->pages * PAGE_BYTES));
        free(slab);
    }
    if (stand_in)
        REAL(cuCtxDestroy_v2)(stand_in);
    capture_restore(mode);
}

/* Takes over the descriptor and the slab, which is released if it cannot be imported. */
static struct slab *adopt(struct slab *slab, const struct wire_frame *reply, int fd) {
    CUstreamCaptureMode mode = capture_relax();
    pool_calls_lock();
    slab->next_imported = imported_slabs;
    imported_slabs = slab;
    imported_count++;
    bool imported = fd >= 0 && slab->pages && import(slab, fd, reply->blob);
    pool_calls_unlock();
    capture_restore(mode);
    if (fd >= 0)
        close(fd); /* every copy of it pins the pool */
    if (!imported)
        slabs_release(slab);
    return imported ? slab : NULL;
}

struct slab *slab_acquire(struct gpu *gpu, unsigned pages, bool *out_of_credit) {
    uint64_t bytes = pages * PAGE_BYTES;
    static _Atomic uint64_t last_tag;
    uint64_t tag = ++last_tag;
    struct wire_frame frame = {.kind = KIND_SLAB, .size = bytes, .count = tag};
    int fd;
    if ((*out_of_credit = !account_try_charge(gpu, bytes)))
        return NULL;
    struct slab *slab = malloc(sizeof *slab);
    bool could_arrive = link_is_answering();
    pins_expect();
    if (!slab || !gpu_ask(gpu, &frame, &fd, NEED_NOT)) {
        if (!frame.kind && could_arrive)
            unanswered_add(gpu, &(struct wire_frame){.kind = KIND_RETURN, .count = tag});
        account_refund(gpu, bytes);
        free(slab);
        return NULL;
    }
    *slab = (struct slab){.gpu = gpu, .id = frame.slab, .pages = pages};
    account_note(gpu, pooled, bytes);
    account_note(gpu, idle, bytes);
    return adopt(slab, &frame, fd);
}

bool slab_is_own(uint64_t id) {
    pool_calls_lock();
    struct slab *slab = imported_slabs;
    while (slab && (slab->id != id || slab->attached))
        slab = slab->next_imported;
    pool_calls_unlock();
    return slab != NULL;
}

struct slab *slab_attach(struct gpu *gpu, uint64_t id) {
    struct wire_frame frame = {.kind = KIND_ATTACH, .slab = id};
    int fd;
    struct slab *slab = malloc(sizeof *slab);
    pins_expect();
    if (!slab || !gpu_ask(gpu, &frame, &fd, NEED_NOT)) {
        free(slab);
        return NULL;
    }
    unsigned pages = frame.size <= WIRE_MAX_SLAB_BYTES ? (unsigned)(frame.size / PAGE_BYTES) : 0;
    *slab = (struct slab){.gpu = gpu, .id = id, .pages = pages, .attached = true};
    account_note(gpu, imported, pages * PAGE_BYTES);
    return adopt(slab, &frame, fd);
}

static void forget_slabs(void) {
    pthread_mutex_init(&pool_calls, NULL);
    imported_slabs = NULL;
    imported_count = 0;
    table_forget(&slab_pages, sizeof(struct page));
}

KEEPER(.forked = forget_slabs)
