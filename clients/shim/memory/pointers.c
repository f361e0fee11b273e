/* Questions about an address. The driver would describe the slab; the program must hear of its block. */
#include <string.h>

#include "loader/driver.h"
#include "memory/ipc.h"
#include "memory/pool.h"

/* Stands for an address in a slab that is in no block, so that the driver gives its usual answer. */
#define NOWHERE ((CUdeviceptr)1)

/* False if the driver is to be asked about `*address`, and believed. */
static bool find_block(CUdeviceptr *address, struct block *block) {
    struct page *page = page_at(*address);
    if (!page)
        return false;
    if (pool_find(page, *address, block) || ipc_find(*address, block))
        return true;
    *address = NOWHERE;
    return false;
}

#define ANSWER(type, value) memcpy(data, &(type){value}, sizeof(type))

static void correct(CUpointer_attribute attribute, void *data, const struct block *block) {
    CUdeviceptr first_page = block->address / PAGE_BYTES * PAGE_BYTES;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        ANSWER(CUcontext, block->context->handle);
        break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        ANSWER(unsigned long long, block->id);
        break;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        /* The driver has written a zero of whichever width it uses. */
        ANSWER(bool, true);
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        ANSWER(CUdeviceptr, block->address);
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        ANSWER(size_t, block->bytes);
        break;
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
        ANSWER(CUdeviceptr, first_page);
        break;
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
        ANSWER(size_t, round_up(block->bytes, PAGE_BYTES));
        break;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        ANSWER(uint32_t, CU_MEM_HANDLE_TYPE_NONE);
        break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        ANSWER(CUmemoryPool, NULL);
        break;
    default:
        break;
    }
}

HOOK(cuPointerGetAttribute, void *data, CUpointer_attribute attribute, CUdeviceptr address) {
    struct block block;
    bool is_pooled = find_block(&address, &block);
    CUresult result = REAL(cuPointerGetAttribute)(data, attribute, address);
    if (is_pooled && result == CUDA_SUCCESS)
        correct(attribute, data, &block);
    return result;
}

HOOK(cuPointerGetAttributes, unsigned count, CUpointer_attribute *attributes, void **data,
     CUdeviceptr address) {
    struct block block;
    bool is_pooled = find_block(&address, &block);
    CUresult result = REAL(cuPointerGetAttributes)(count, attributes, data, address);
    for (unsigned index = 0; is_pooled && result == CUDA_SUCCESS && index < count; index++)
        correct(attributes[index], data[index], &block);
    return result;
}

HOOK(cuMemGetAddressRange_v2, CUdeviceptr *base, size_t *bytes, CUdeviceptr address) {
    struct block block;
    if (!find_block(&address, &block))
        return REAL(cuMemGetAddressRange_v2)(base, bytes, address);
    struct context *context;
    CUresult result = context_current(&context);
    if (result == CUDA_SUCCESS && base)
        *base = block.address;
    if (result == CUDA_SUCCESS && bytes)
        *bytes = block.bytes;
    return result;
}
