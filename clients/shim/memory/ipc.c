/* cuIpc handles. The driver makes none for pool memory, so a pooled block's handle is the shim's own: it
 * names a slab, which the broker lets another process of the same user import. */
#include "memory/ipc.h"

#include <stdlib.h>
#include <string.h>

#include "core/account.h"
#include "core/current.h"
#include "core/keeper.h"
#include "core/process.h"
#include "link/log.h"
#include "loader/driver.h"
#include "memory/pool.h"
#include "park/obstacles.h"
#include "spill/blocks.h"

DRIVER_FUNCTION(cuMemGetAddressRange_v2);

#define MAGIC "gpuquota block 1"

struct handle {
    char magic[sizeof MAGIC - 1];
    uint8_t gpu[16];
    uint64_t slab, offset, bytes, block_id;
};
_Static_assert(sizeof(struct handle) == sizeof(CUipcMemHandle), "it travels as the driver's does");

/* A block of another process's that is open in a context here. `block.slab` is NULL if it is not pooled. */
struct view {
    struct view *next;
    struct block block;
    unsigned opens;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct view *views;

HOOK(cuIpcGetMemHandle, CUipcMemHandle *out, CUdeviceptr address) {
    struct page *page = page_at(address);
    struct block block;
    if (!page && spill_find(address, &block)) {
        log_once("a spilled block cannot be shared through cuIpc. Raise the limit, so that it fits the GPU.");
        return CUDA_ERROR_INVALID_VALUE;
    }
    if (!page)
        return REAL(cuIpcGetMemHandle)(out, address);
    if (!out || !pool_find(page, address, &block))
        return CUDA_ERROR_INVALID_VALUE;
    log_once("this job shares pooled GPU memory through cuIpc, which opens only in your own capped jobs.\n"
             "          To share with an uncapped program or another user, set GPUQUOTA_ALLOCATOR=direct.");
    struct handle handle = {.slab = block.slab->id,
                            .offset = block.address - block.slab->base,
                            .bytes = block.bytes,
                            .block_id = block.id};
    memcpy(handle.magic, MAGIC, sizeof handle.magic);
    memcpy(handle.gpu, block.slab->gpu->uuid, sizeof handle.gpu);
    memcpy(out, &handle, sizeof handle);
    return CUDA_SUCCESS;
}

bool ipc_find(CUdeviceptr address, struct block *block) {
    pthread_mutex_lock(&lock);
    struct view *view = views;
    while (view && !(view->block.slab && address - view->block.address < view->block.bytes))
        view = view->next;
    if (view)
        *block = view->block;
    pthread_mutex_unlock(&lock);
    return view != NULL;
}

/* From here to the hooks, the lock is held. */

static struct slab *attached_slab(uint64_t id) {
    for (struct view *view = views; view; view = view->next)
        if (view->block.slab && view->block.slab->id == id)
            return view->block.slab;
    return NULL;
}

static void detach_if_unused(struct slab *slab) {
    if (!attached_slab(slab->id))
        slabs_release(slab);
}

static bool add_view(struct block block) {
    struct view *view = views;
    while (view && (view->block.address != block.address || view->block.context != block.context))
        view = view->next;
    if (!view) {
        if (!(view = calloc(1, sizeof *view)))
            return false;
        view->next = views;
        view->block = block;
        views = view;
        obstacle_count(OBSTACLE_IPC, 1);
        if (!block.slab)
            account_note(block.context->gpu, imported, round_up(block.bytes, PAGE_BYTES));
    }
    view->opens++;
    return true;
}

static void remove_view(struct view **place) {
    struct view *view = *place;
    *place = view->next;
    obstacle_count(OBSTACLE_IPC, -1);
    if (view->block.slab)
        detach_if_unused(view->block.slab);
    else
        account_note(view->block.context->gpu, imported, -round_up(view->block.bytes, PAGE_BYTES));
    free(view);
}

static CUresult open_pooled(const struct handle *handle, struct gpu *gpu, struct context *context,
                            CUdeviceptr *address) {
    struct slab *slab = attached_slab(handle->slab);
    if (!slab && !(slab = gpu ? slab_attach(gpu, handle->slab) : NULL)) {
        log_once(
            "a cuIpc handle could not be opened. The block is pooled, so it opens only for the same user,\n"
            "          on a GPU that the process sees, and while the broker that made it runs.\n"
            "          Run the job that shares it with GPUQUOTA_ALLOCATOR=direct.");
        return CUDA_ERROR_INVALID_HANDLE;
    }
    uint64_t slab_bytes = slab->pages * PAGE_BYTES;
    struct block block = {slab->base + handle->offset, handle->bytes, handle->block_id ^ handle->slab,
                          context, slab};
    bool is_inside = handle->offset < slab_bytes && handle->bytes <= slab_bytes - handle->offset;
    if (!is_inside || !add_view(block)) {
        detach_if_unused(slab);
        return is_inside ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_INVALID_HANDLE;
    }
    *address = block.address;
    return CUDA_SUCCESS;
}

static struct gpu *visible_gpu(const uint8_t uuid[16]) {
    struct gpu *gpu = gpu_of_uuid(uuid);
    for (CUdevice device = 0; !gpu && device < gpus_count(); device++)
        if (gpu_unless_refused(device))
            gpu = gpu_of_uuid(uuid);
    return gpu;
}

static CUresult open_handle(CUdeviceptr *address, CUipcMemHandle given, unsigned flags,
                            CUresult (*call)(CUdeviceptr *, CUipcMemHandle, unsigned)) {
    struct handle handle;
    struct context *context;
    memcpy(&handle, &given, sizeof handle);
    CUresult result = context_current(&context);
    if (result != CUDA_SUCCESS)
        return result;
    if (memcmp(handle.magic, MAGIC, sizeof handle.magic) != 0) {
        CUdeviceptr base;
        size_t bytes;
        if ((result = call(address, given, flags)) == CUDA_SUCCESS &&
            REAL(cuMemGetAddressRange_v2)(&base, &bytes, *address) == CUDA_SUCCESS) {
            pthread_mutex_lock(&lock);
            add_view((struct block){.address = *address, .bytes = bytes, .context = context});
            pthread_mutex_unlock(&lock);
        }
        return result;
    }
    if (!address || flags & ~(unsigned)CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return CUDA_ERROR_INVALID_VALUE;
    if (slab_is_own(handle.slab)) /* as the driver answers for a handle of this process's own */
        return CUDA_ERROR_INVALID_CONTEXT;
    struct gpu *gpu = visible_gpu(handle.gpu);
    pthread_mutex_lock(&lock);
    result = open_pooled(&handle, gpu, context, address);
    pthread_mutex_unlock(&lock);
    return result;
}

HOOK(cuIpcOpenMemHandle, CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    return open_handle(address, handle, flags, REAL(cuIpcOpenMemHandle));
}

HOOK(cuIpcOpenMemHandle_v2, CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    return open_handle(address, handle, flags, REAL(cuIpcOpenMemHandle_v2));
}

/* The current context's view if it has one, else any. */
static struct view **find_view(CUdeviceptr address, struct context *context) {
    struct view **found = NULL;
    for (struct view **place = &views; *place; place = &(*place)->next)
        if ((*place)->block.address == address && (!found || (*place)->block.context == context))
            found = place;
    return found;
}

HOOK(cuIpcCloseMemHandle, CUdeviceptr address) {
    struct context *context = NULL;
    CUresult result = context_current(&context);
    bool is_pooled = page_at(address) != NULL;
    /* Work may still be using the block, and the driver would unmap pool memory without waiting. */
    if (is_pooled && (result != CUDA_SUCCESS || (result = block_wait_for_work(context)) != CUDA_SUCCESS))
        return result;
    pthread_mutex_lock(&lock);
    struct view **place = find_view(address, context);
    if (!is_pooled)
        result = REAL(cuIpcCloseMemHandle)(address);
    else if (!place)
        result = CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS && place && --(*place)->opens == 0)
        remove_view(place);
    pthread_mutex_unlock(&lock);
    return result;
}

static void close_views(struct context *context) {
    pthread_mutex_lock(&lock);
    for (struct view **place = &views; *place;)
        if ((*place)->block.context == context)
            remove_view(place);
        else
            place = &(*place)->next;
    pthread_mutex_unlock(&lock);
}

static void forget_views(void) {
    pthread_mutex_init(&lock, NULL);
    views = NULL;
}

KEEPER(.context_ended = close_views, .forked = forget_views)
