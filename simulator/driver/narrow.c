/* The first versions of the calls that allocate, whose addresses and sizes have 32 bits. */
#include "driver.h"

#define NARROW_START 0x80000000ULL /* above a program that is loaded low, and its heap */
#define NARROW_END 0x100000000ULL

void narrow_region_free(struct region *region) {
    memory_release(region->place.memory);
    region_remove(region);
}

API(cuMemAlloc)(CUdeviceptr_v1 *address, unsigned size) {
    CURRENT_CONTEXT(context);
    REQUIRE(address && size);
    TRY(capture_check_unsafe());
    CUdeviceptr start = NARROW_START;
    for (struct region *taken; (taken = region_overlapping(start, size));)
        start = round_up(taken->start + taken->size, PAGE_BYTES);
    if (start + size > NARROW_END)
        return CUDA_ERROR_OUT_OF_MEMORY;
    struct memory *memory;
    TRY(memory_create(&memory, context->card, round_up(size, PAGE_BYTES)));
    region_add(
        (struct region){start, size, REGION_BLOCK, context->card, context->owner, .place = {memory, 0}});
    return ANSWER(address, start);
}

API(cuMemAllocPitch)(CUdeviceptr_v1 *address, unsigned *pitch, unsigned width, unsigned height,
                     unsigned element) {
    REQUIRE(pitch && (element == 4 || element == 8 || element == 16));
    size_t padded = round_up(width, 512);
    if (padded * height > UINT_MAX)
        return CUDA_ERROR_OUT_OF_MEMORY;
    return sim_cuMemAlloc(address, padded * height) ?: ANSWER(pitch, padded);
}

API_UNLOCKED(cuMemFree)(CUdeviceptr_v1 address) {
    return sim_cuMemFree_v2(address);
}

API(cuMemcpyHtoD)(CUdeviceptr_v1 to, const void *from, unsigned bytes) {
    return sim_cuMemcpyHtoD_v2(to, from, bytes);
}

API(cuMemcpyDtoH)(void *to, CUdeviceptr_v1 from, unsigned bytes) {
    return sim_cuMemcpyDtoH_v2(to, from, bytes);
}

API(cuMemAllocHost)(void **address, unsigned size) {
    return sim_cuMemAllocHost_v2(address, size);
}

API(cuArray3DCreate)(CUarray *created, const CUDA_ARRAY3D_DESCRIPTOR_v1 *old) {
    REQUIRE(old);
    CUDA_ARRAY3D_DESCRIPTOR shape = {old->Width,  old->Height,      old->Depth,
                                     old->Format, old->NumChannels, old->Flags};
    return sim_cuArray3DCreate_v2(created, &shape);
}

API(cuArrayCreate)(CUarray *created, const CUDA_ARRAY_DESCRIPTOR_v1 *old) {
    REQUIRE(old);
    CUDA_ARRAY_DESCRIPTOR shape = {old->Width, old->Height, old->Format, old->NumChannels};
    return sim_cuArrayCreate_v2(created, &shape);
}
