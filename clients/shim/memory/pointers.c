/* Questions about an address. The driver would describe the slab; the program must hear of its block. */
#include <string.h>

#include "core/current.h"
#include "hooks/virtual.h"
#include "loader/driver.h"
#include "memory/ipc.h"
#include "memory/pool.h"
#include "spill/blocks.h"

/* Stands for an address in a slab that is in no block, so that the driver gives its usual answer. */
#define NOWHERE ((CUdeviceptr)1)

/* False if the driver is to be asked about `*address`, and believed. */
static bool find_block(CUdeviceptr *address, struct block *block) {
    struct page *page = page_at(*address);
    if (!page && !spill_owns(*address))
        return false;
    if (page ? pool_find(page, *address, block) || ipc_find(*address, block) : spill_find(*address, block))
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
        ANSWER(bool, block->slab != NULL);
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

/* Wherever spilled memory lies, it belongs to the GPU that it was asked of. */
static void correct_device(CUpointer_attribute attribute, void *data, const struct block *block,
                           CUdeviceptr address) {
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL && attribute != CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
        return;
    struct gpu *home = !block ? virtual_spilled_from(address) : block->slab ? NULL : block->context->gpu;
    if (home)
        ANSWER(int, attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : home->device);
}

HOOK(cuPointerGetAttribute, void *data, CUpointer_attribute attribute, CUdeviceptr address) {
    struct block block;
    bool is_placed = find_block(&address, &block);
    CUresult result = REAL(cuPointerGetAttribute)(data, attribute, address);
    if (is_placed && result == CUDA_SUCCESS)
        correct(attribute, data, &block);
    if (result == CUDA_SUCCESS)
        correct_device(attribute, data, is_placed ? &block : NULL, address);
    return result;
}

HOOK(cuPointerGetAttributes, unsigned count, CUpointer_attribute *attributes, void **data,
     CUdeviceptr address) {
    struct block block;
    bool is_placed = find_block(&address, &block);
    CUresult result = REAL(cuPointerGetAttributes)(count, attributes, data, address);
    for (unsigned index = 0; result == CUDA_SUCCESS && index < count; index++) {
        if (is_placed)
            correct(attributes[index], data[index], &block);
        correct_device(attributes[index], data[index], is_placed ? &block : NULL, address);
    }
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
