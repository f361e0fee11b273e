/* Memory that the host can touch too: pinned, registered and managed. Its device address is its own. */
#include "driver.h"

#include <sys/mman.h>

static CUresult map_region(void **address, struct region region) {
    void *bytes =
        mmap(NULL, region.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (bytes == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    region.start = region.place.offset = (CUdeviceptr)bytes;
    if (region_overlapping(region.start, region.size)) {
        say("the program unmapped host memory that it had not unregistered");
        munmap(bytes, region.size);
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    }
    region_add(region);
    return ANSWER(address, bytes);
}

void host_region_free(struct region *region) {
    if (region->kind == REGION_MANAGED)
        memory_release(region->owner);
    if (region->kind != REGION_REGISTERED)
        munmap((void *)region->start, region->size);
    region_remove(region);
}

API(cuMemHostAlloc)(void **address, size_t size, unsigned flags) {
    CURRENT_CONTEXT(context);
    REQUIRE(address && size && !(flags & ~7U));
    TRY(capture_check_unsafe());
    struct region region = {.size = size, .kind = REGION_PINNED, .card = HOST, .context = context->owner};
    region.flags = flags | CU_MEMHOSTALLOC_DEVICEMAP;
    return map_region(address, region);
}

API(cuMemAllocHost_v2)(void **address, size_t size) {
    return sim_cuMemHostAlloc(address, size, 0);
}

/* Waits for every context's work, since any of them may be copying there. */
static CUresult forget(void *address, enum region_kind kind, CUresult if_unknown) {
    TRY(capture_check_unsafe());
    for (CUstream stream = all_streams; stream; stream = stream->next)
        if (stream->first)
            streams_finish(stream->context);
    struct region *region = region_at((CUdeviceptr)address);
    if (!region || region->kind != kind || region->start != (CUdeviceptr)address)
        return if_unknown;
    host_region_free(region);
    return CUDA_SUCCESS;
}

API(cuMemFreeHost)(void *address) {
    return address ? forget(address, REGION_PINNED, CUDA_ERROR_INVALID_VALUE) : CUDA_SUCCESS;
}

API_ALIAS(cuMemHostRegister, cuMemHostRegister_v2)
API(cuMemHostRegister_v2)(void *address, size_t size, unsigned flags) {
    CURRENT_CONTEXT(context);
    CUdeviceptr start = (CUdeviceptr)address;
    REQUIRE(start && size && size <= MAX_BYTES && (start + size <= BLOCKS_START || start >= RANGES_END));
    TRY(capture_check_unsafe());
    if (region_overlapping(start, size))
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    region_add(
        (struct region){start, size, REGION_REGISTERED, HOST, context->owner, {NULL, start}, .flags = flags});
    return CUDA_SUCCESS;
}

API(cuMemHostUnregister)(void *address) {
    return forget(address, REGION_REGISTERED, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

API(cuMemHostGetDevicePointer_v2)(CUdeviceptr *device_address, void *address, unsigned flags) {
    CURRENT_CONTEXT(context);
    struct region *region = region_at((CUdeviceptr)address);
    REQUIRE(region && region->kind >= REGION_PINNED && !flags);
    return ANSWER(device_address, (CUdeviceptr)address);
}

API(cuMemHostGetFlags)(unsigned *flags, void *address) {
    struct region *region = region_at((CUdeviceptr)address);
    REQUIRE(region && region->kind >= REGION_PINNED);
    return ANSWER(flags, region->flags);
}

/* It counts as all on the card from the start, so a card cannot be oversubscribed. */
API(cuMemAllocManaged)(CUdeviceptr *address, size_t size, unsigned flags) {
    CURRENT_CONTEXT(context);
    REQUIRE(address && size && (flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST));
    TRY(size > MAX_BYTES ? CUDA_ERROR_OUT_OF_MEMORY : capture_check_unsafe());
    struct memory *charge;
    TRY(memory_create(&charge, context->card, 0));
    charge->is_managed = true;
    struct region region = {.size = size,
                            .kind = REGION_MANAGED,
                            .card = context->card,
                            .context = context->owner,
                            .owner = charge};
    void *bytes = NULL;
    CUresult result = memory_resize(charge, size) ?: map_region(&bytes, region);
    if (result)
        memory_release(charge);
    return result ?: ANSWER(address, (CUdeviceptr)bytes);
}

/* Managed memory never moves here, so hints are only checked. */
static CUresult check_managed(CUdeviceptr address, size_t size) {
    struct region *region = region_at(address);
    REQUIRE(region && region_is_managed(region) && size <= region->start + region->size - address);
    return CUDA_SUCCESS;
}

API(cuMemAdvise)(CUdeviceptr address, size_t size, UNUSED CUmem_advise advice, UNUSED CUdevice device) {
    return check_managed(address, size);
}

API(cuMemAdvise_v2)(CUdeviceptr address, size_t size, UNUSED CUmem_advise advice,
                    UNUSED CUmemLocation where) {
    return check_managed(address, size);
}

API(cuMemPrefetchAsync)(CUdeviceptr address, size_t size, CUdevice device, CUstream stream) {
    TRY(device == CU_DEVICE_CPU ? CUDA_SUCCESS : device_check(device));
    return stream_use(&stream) ?: check_managed(address, size);
}

API(cuMemPrefetchAsync_v2)(CUdeviceptr address, size_t size, CUmemLocation location, unsigned flags,
                           CUstream stream) {
    REQUIRE(!flags);
    CUdevice device = location.type == CU_MEM_LOCATION_TYPE_DEVICE ? location.id : CU_DEVICE_CPU;
    return sim_cuMemPrefetchAsync(address, size, device, stream);
}

API(cuStreamAttachMemAsync)(CUstream stream, CUdeviceptr address, size_t size, UNUSED unsigned flags) {
    return stream_use(&stream) ?: check_managed(address, size);
}
