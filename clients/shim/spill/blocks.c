/* A spilled block lies in an extent: pieces that are mapped side by side. A large block has one to itself.
 * Small ones fill a page in turn, as the driver's do, and it goes back with the last of them. */
#include "spill/blocks.h"

#include <stdlib.h>
#include <string.h>

#include "core/capture.h"
#include "core/charge.h"
#include "core/keeper.h"
#include "hooks/ranges.h"
#include "loader/driver.h"
#include "spill/pieces.h"
#include "spill/pytorch.h"

DRIVER_FUNCTION(cuMemAddressFree);
DRIVER_FUNCTION(cuMemAddressReserve);
DRIVER_FUNCTION(cuMemMap);
DRIVER_FUNCTION(cuMemSetAccess);
DRIVER_FUNCTION(cuMemUnmap);

enum { ALIGNMENT_BYTES = 512 };

struct extent {
    struct range addresses;
    struct context *context;
    uint64_t filled_bytes;
    unsigned blocks, piece_count;
    struct extent *next; /* in `emptied` */
    struct piece pieces[];
};

struct spilled {
    struct range addresses;
    struct extent *extent;
    uint64_t id;
};

/* Never held across a driver call or a message. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ranges extents, blocks;
static struct extent *open_pages[MAX_CONTEXTS];
static struct extent *emptied; /* during a capture, when the context's work could not be waited for */
static uint64_t last_id;
static _Atomic bool any_spilled;

/* Extents */

static void destroy(struct extent *extent, unsigned mapped_count) {
    CUstreamCaptureMode mode = capture_relax();
    CUdeviceptr at = extent->addresses.start;
    for (unsigned index = 0; index < extent->piece_count; at += extent->pieces[index++].bytes) {
        if (index < mapped_count)
            REAL(cuMemUnmap)(at, extent->pieces[index].bytes);
        piece_release(&extent->pieces[index]);
    }
    if (extent->addresses.start)
        REAL(cuMemAddressFree)(extent->addresses.start, extent->addresses.length);
    capture_restore(mode);
    free(extent);
}

static CUresult allow(CUdeviceptr address, uint64_t bytes, CUdevice device) {
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return REAL(cuMemSetAccess)(address, bytes, &access, 1);
}

static CUresult map(const struct piece *piece, CUdeviceptr address) {
    CUresult result = REAL(cuMemMap)(address, piece->bytes, 0, piece->handle, 0);
    if (result == CUDA_SUCCESS &&
        (result = allow(address, piece->bytes, piece->home->device)) != CUDA_SUCCESS)
        REAL(cuMemUnmap)(address, piece->bytes);
    /* Such memory ignores cuCtxEnablePeerAccess, so the process's other GPUs get access where they can. */
    for (CUdevice device = 0; result == CUDA_SUCCESS && device < gpus_count(); device++) {
        struct gpu *other = gpu_if_open(device);
        if (other && other != piece->home && other->contexts)
            allow(address, piece->bytes, device);
    }
    return result;
}

static struct extent *make_extent(struct context *context, uint64_t bytes) {
    struct piece pieces[MAX_PIECES];
    unsigned count = pieces_spill(context->gpu, bytes, pieces), mapped = 0;
    struct extent *extent = count ? malloc(sizeof *extent + count * sizeof *pieces) : NULL;
    if (!extent) {
        while (count)
            piece_release(&pieces[--count]);
        return NULL;
    }
    *extent = (struct extent){.addresses.length = bytes, .context = context, .piece_count = count};
    memcpy(extent->pieces, pieces, count * sizeof *pieces);
    CUdeviceptr at;
    CUresult result = REAL(cuMemAddressReserve)(&at, bytes, 0, 0, 0);
    extent->addresses.start = result == CUDA_SUCCESS ? at : 0;
    while (result == CUDA_SUCCESS && mapped < count && (result = map(&pieces[mapped], at)) == CUDA_SUCCESS)
        at += pieces[mapped++].bytes;
    if (result == CUDA_SUCCESS)
        return extent;
    piece_complain(pieces[mapped].place, result);
    destroy(extent, mapped);
    return NULL;
}

/* These two need the lock. */

static bool place_in(struct extent *extent, struct spilled *block) {
    if (!extent || block->addresses.length > extent->addresses.length - extent->filled_bytes)
        return false;
    block->addresses.start = extent->addresses.start + extent->filled_bytes;
    if (!ranges_add(&blocks, &block->addresses))
        return false;
    block->extent = extent;
    block->id = UINT64_C(1) << 61 | ++last_id;
    extent->filled_bytes += round_up(block->addresses.length, ALIGNMENT_BYTES);
    extent->blocks++;
    return true;
}

/* Returns its extent if that is now empty, and the caller's to destroy. */
static struct extent *take_out(struct spilled *block) {
    struct extent *extent = block->extent;
    ranges_remove(&blocks, &block->addresses);
    free(block);
    if (--extent->blocks)
        return NULL;
    ranges_remove(&extents, &extent->addresses);
    if (open_pages[extent->context->index] == extent)
        open_pages[extent->context->index] = NULL;
    return extent;
}

/* Blocks */

static bool place_in_new_extent(struct context *context, struct spilled *block) {
    CUstreamCaptureMode mode = capture_relax();
    struct extent *extent = make_extent(context, round_up(block->addresses.length, PAGE_BYTES));
    capture_restore(mode);
    if (!extent)
        return false;
    pthread_mutex_lock(&lock);
    any_spilled = true;
    bool placed = ranges_add(&extents, &extent->addresses) && place_in(extent, block);
    if (!placed)
        ranges_remove(&extents, &extent->addresses);
    else if (block->addresses.length <= SMALL_BYTES)
        open_pages[context->index] = extent;
    pthread_mutex_unlock(&lock);
    if (!placed)
        destroy(extent, extent->piece_count);
    return placed;
}

static bool spill(struct context *context, uint64_t bytes, CUdeviceptr *address) {
    struct spilled *block = malloc(sizeof *block);
    if (!block)
        return false;
    block->addresses.length = bytes;
    pthread_mutex_lock(&lock);
    bool placed = bytes <= SMALL_BYTES && place_in(open_pages[context->index], block);
    pthread_mutex_unlock(&lock);
    if (placed || (placed = place_in_new_extent(context, block)))
        *address = block->addresses.start;
    else
        free(block);
    return placed;
}

CUresult spill_allocate(struct context *context, uint64_t bytes, block_allocator *on_gpu,
                        CUdeviceptr *address) {
    account_hush(true);
    CUresult result = on_gpu(context, bytes, address);
    account_hush(false);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
        if (pytorch_will_retry())
            return result;
        /* The second try may wait for others to give back, and its denial is explained. */
        result = spill(context, bytes, address) ? CUDA_SUCCESS : on_gpu(context, bytes, address);
    }
    pytorch_is_done();
    return result;
}

bool spill_owns(CUdeviceptr address) {
    if (!any_spilled)
        return false;
    pthread_mutex_lock(&lock);
    bool owns = ranges_at(&extents, address);
    pthread_mutex_unlock(&lock);
    return owns;
}

bool spill_find(CUdeviceptr address, struct block *found) {
    if (!any_spilled)
        return false;
    pthread_mutex_lock(&lock);
    struct spilled *block = ranges_at(&blocks, address);
    if (block)
        *found = (struct block){.address = block->addresses.start,
                                .bytes = block->addresses.length,
                                .id = block->id,
                                .context = block->extent->context};
    pthread_mutex_unlock(&lock);
    return block;
}

static void destroy_later(struct extent *extent) {
    pthread_mutex_lock(&lock);
    extent->next = emptied;
    emptied = extent;
    pthread_mutex_unlock(&lock);
    gpus_poll();
}

bool spill_free(CUdeviceptr address, CUresult *result) {
    struct block found;
    if (!spill_owns(address))
        return false;
    *result = CUDA_ERROR_INVALID_VALUE;
    if (!spill_find(address, &found) || found.address != address)
        return true;
    CUresult waited = block_wait_for_work(found.context);
    if (waited != CUDA_SUCCESS && waited != CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
        *result = waited;
        return true;
    }
    pthread_mutex_lock(&lock);
    struct spilled *block = ranges_at(&blocks, address);
    bool is_same = block && block->id == found.id; /* another thread may have freed it meanwhile */
    struct extent *extent = is_same ? take_out(block) : NULL;
    pthread_mutex_unlock(&lock);
    if (extent && waited == CUDA_SUCCESS)
        destroy(extent, extent->piece_count);
    else if (extent)
        destroy_later(extent);
    if (is_same)
        *result = CUDA_SUCCESS;
    return true;
}

/* Keeping */

/* Takes one from `emptied`: of this context, or with none of this GPU. */
static struct extent *take_emptied(struct gpu *gpu, struct context *context) {
    pthread_mutex_lock(&lock);
    struct extent **link = &emptied, *extent;
    while ((extent = *link) && (context ? extent->context != context : extent->context->gpu != gpu))
        link = &extent->next;
    if (extent)
        *link = extent->next;
    pthread_mutex_unlock(&lock);
    return extent;
}

static bool destroy_emptied(struct gpu *gpu) {
    for (struct extent *extent; any_spilled && (extent = take_emptied(gpu, NULL));) {
        if (block_wait_for_work(extent->context) == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
            destroy_later(extent);
            return true;
        }
        destroy(extent, extent->piece_count);
    }
    return false;
}

/* The driver does not free such memory with a context, as it does a block. */
static void free_with_context(struct context *context) {
    if (!any_spilled)
        return;
    pthread_mutex_lock(&lock);
    uint64_t at = 0;
    for (struct spilled *block; (block = ranges_first(&blocks, at, UINT64_MAX));) {
        at = block->addresses.start + block->addresses.length;
        struct extent *extent = block->extent->context == context ? take_out(block) : NULL;
        if (extent) {
            extent->next = emptied;
            emptied = extent;
        }
    }
    pthread_mutex_unlock(&lock);
    for (struct extent *extent; (extent = take_emptied(NULL, context));)
        destroy(extent, extent->piece_count);
}

static void forget_all(void) {
    extents = blocks = (struct ranges){0};
    memset(open_pages, 0, sizeof open_pages);
    emptied = NULL;
    any_spilled = false;
    pthread_mutex_init(&lock, NULL);
}

KEEPER(.refresh = destroy_emptied, .context_ended = free_with_context, .forked = forget_all)
