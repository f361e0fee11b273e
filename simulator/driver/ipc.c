/* cuIpc: sharing a cuMemAlloc block by a handle that is only bytes. */
#include "driver.h"

struct handle {
    uint64_t object, process, block;
    uint64_t offset, size;
    uint8_t blank;
};
_Static_assert(sizeof(struct handle) <= CU_IPC_HANDLE_SIZE, "it must fit");

static struct opening {
    struct handle handle;
    struct region *region;
    unsigned count;
} *openings;
static size_t opening_count;

API(cuIpcGetMemHandle)(CUipcMemHandle *exported, CUdeviceptr address) {
    CURRENT_CONTEXT(context);
    struct region *region = region_at(address);
    REQUIRE(exported && region && region->kind == REGION_BLOCK); /* not pool or cuMemCreate memory */
    struct memory *memory = region->place.memory;
    TRY(memory_share(memory, OBJECT_BLOCK));
    struct handle handle = {memory->object,       driver.process, region->id,
                            region->place.offset, region->size,   memory->blank};
    memset(exported, 0, sizeof *exported);
    memcpy(exported, &handle, offsetof(struct handle, blank) + sizeof handle.blank);
    return CUDA_SUCCESS;
}

API_ALIAS(cuIpcOpenMemHandle, cuIpcOpenMemHandle_v2)
API(cuIpcOpenMemHandle_v2)(CUdeviceptr *address, CUipcMemHandle exported, unsigned flags) {
    CURRENT_CONTEXT(context);
    REQUIRE(address && !(flags & ~CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    struct handle handle;
    memcpy(&handle, &exported, sizeof handle);
    if (handle.process == driver.process)
        return CUDA_ERROR_INVALID_CONTEXT;
    for (struct opening *opening = openings; opening < openings + opening_count; opening++)
        if (opening->handle.object == handle.object && opening->handle.block == handle.block &&
            opening->region->context == context->owner) {
            opening->count++;
            return ANSWER(address, opening->region->start);
        }
    processes_sweep(driver.machine);
    struct object *object = object_find(driver.machine, handle.object);
    REQUIRE(object && object->kind == OBJECT_BLOCK && object->holders[0].id == handle.process &&
            process_listed(driver.machine, handle.process));
    REQUIRE(handle.size && handle.offset < PAGE_BYTES && handle.size <= MAX_BYTES);
    if (object->card != context->card && !(flags && SWITCH(PEER_ACCESS)))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    struct memory *memory;
    TRY(memory_import(&memory, handle.object, handle.blank));
    CUdeviceptr start = range_take(handle.offset + handle.size, PAGE_BYTES, 0);
    if (!start) {
        memory_release(memory);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    memory_count_import(memory, object->bytes);
    context->peers |= access_bit(memory->card);
    struct region *region =
        region_add((struct region){start + handle.offset, handle.size, REGION_IPC, memory->card,
                                   context->owner, .place = {memory, handle.offset}});
    APPEND(openings, opening_count, ((struct opening){handle, region, 1}));
    return ANSWER(address, region->start);
}

static struct opening *opening_of(struct region *region) {
    struct opening *opening = openings;
    while (opening->region != region)
        opening++;
    return opening;
}

void ipc_region_close(struct region *region) {
    struct opening *opening = opening_of(region);
    *opening = openings[--opening_count];
    range_return(region->start - region->place.offset);
    memory_release(region->place.memory);
    region_remove(region);
}

API(cuIpcCloseMemHandle)(CUdeviceptr address) {
    CURRENT_CONTEXT(context);
    streams_finish(context);
    struct region *region = region_at(address);
    REQUIRE(region && region->kind == REGION_IPC && region->start == address);
    if (--opening_of(region)->count == 0)
        ipc_region_close(region);
    return CUDA_SUCCESS;
}
