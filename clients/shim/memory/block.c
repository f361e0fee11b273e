/* cuMemAlloc and cuMemFree: the choice of a backing. */
#include "memory/block.h"

#include "core/current.h"
#include "core/keeper.h"
#include "loader/driver.h"
#include "memory/direct.h"
#include "memory/pool.h"
#include "spill/blocks.h"
#include "spill/pytorch.h"

CUresult block_make(uint64_t bytes, bool unseen, block_maker *make, void *argument, CUdeviceptr *address) {
    struct context *context;
    CUresult result = context_current(&context);
    return result == CUDA_SUCCESS ? direct_make(context, bytes, unseen, make, argument, address) : result;
}

static block_maker make_plain;

static inline CUresult allocate(struct context *context, uint64_t bytes, CUdeviceptr *address) {
    if (pool_allocate(context, bytes, address))
        return CUDA_SUCCESS;
    return direct_make(context, bytes, false, make_plain, NULL, address);
}

HOOK(cuMemAlloc_v2, CUdeviceptr *address, size_t bytes) {
    if (!address || !bytes) /* takes no memory: the driver knows the right error */
        return REAL(cuMemAlloc_v2)(address, bytes);
    struct context *context;
    CUresult result = context_current(&context);
    if (result != CUDA_SUCCESS)
        return result;
    if (__builtin_expect(context->gpu->spills, false))
        return spill_allocate(context, bytes, allocate, address);
    bool is_retry = __builtin_expect(context->gpu->has_refused, false) && pytorch_is_retrying();
    result = allocate(context, bytes, address);
    if (is_retry)
        pytorch_is_done();
    return result;
}

static CUresult make_plain(void *unused, CUdeviceptr *address, uint64_t *bytes) {
    (void)unused;
    return REAL(cuMemAlloc_v2)(address, *bytes);
}

HOOK(cuMemFree_v2, CUdeviceptr address) {
    CUresult result;
    if (block_free(address, &result) || keepers_free(address, block_release, &result))
        return result;
    return block_release(address);
}

bool block_owns(CUdeviceptr address) {
    return page_at(address) || direct_owns(address) || spill_owns(address);
}

bool block_free(CUdeviceptr address, CUresult *result) {
    struct page *page = page_at(address);
    if (page)
        *result = pool_free(page, address);
    return page || direct_free(address, block_release, result) || spill_free(address, result);
}

/* The 32-bit forms from before CUDA 3.2, whose addresses no slab could have. */

static block_maker make_narrow;

HOOK(cuMemAlloc, unsigned *address, unsigned bytes) {
    if (!address || !bytes)
        return REAL(cuMemAlloc)(address, bytes);
    CUdeviceptr wide;
    return block_make(bytes, false, make_narrow, address, &wide);
}

static CUresult make_narrow(void *narrow, CUdeviceptr *address, uint64_t *bytes) {
    CUresult result = REAL(cuMemAlloc)(narrow, (unsigned)*bytes);
    if (result == CUDA_SUCCESS)
        *address = *(unsigned *)narrow;
    return result;
}

static CUresult release_narrow(CUdeviceptr address);

HOOK(cuMemFree, unsigned address) {
    CUresult result;
    return direct_free(address, release_narrow, &result) ? result : release_narrow(address);
}

static CUresult release_narrow(CUdeviceptr address) {
    return REAL(cuMemFree)((unsigned)address);
}
