/* Virtual memory management. Physical memory lives while it has a handle, a mapping or a descriptor. */
#include "driver.h"

#include <sys/mman.h>
#include <unistd.h>

struct physical {
    struct memory *memory;
    size_t size;
    CUmemAllocationProp properties;
    int handles, mappings;
};

struct note {
    size_t size;
    CUmemAllocationProp properties;
    uint8_t blank;
};

static struct reservation {
    CUdeviceptr start;
    size_t size;
} *reservations;
static size_t reservation_count;

static struct reservation *reservation_around(CUdeviceptr start, size_t size) {
    for (struct reservation *at = reservations; at < reservations + reservation_count; at++)
        if (start >= at->start && size <= at->size && start - at->start <= at->size - size)
            return at;
    return NULL;
}

API(cuMemAddressReserve)(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr wanted,
                         unsigned long long flags) {
    REQUIRE(start && size && size % PAGE_BYTES == 0 && !(alignment & (alignment - 1)) && !flags);
    CUdeviceptr taken = range_take(size, MAX(alignment, PAGE_BYTES), wanted);
    if (!taken)
        return CUDA_ERROR_OUT_OF_MEMORY;
    APPEND(reservations, reservation_count, ((struct reservation){taken, size}));
    return ANSWER(start, taken);
}

API(cuMemAddressFree)(CUdeviceptr start, size_t size) {
    struct reservation *reservation = reservation_around(start, size);
    REQUIRE(reservation && reservation->size == size && !region_overlapping(start, size));
    range_return(start);
    *reservation = reservations[--reservation_count];
    return CUDA_SUCCESS;
}

API(cuMemGetAllocationGranularity)(size_t *granularity, const CUmemAllocationProp *properties,
                                   UNUSED CUmemAllocationGranularity_flags option) {
    int card;
    REQUIRE(properties);
    return card_of_location(&properties->location, &card) ?: ANSWER(granularity, PAGE_BYTES);
}

static CUmemGenericAllocationHandle physical_new(struct memory *memory, size_t size,
                                                 CUmemAllocationProp properties) {
    struct physical *physical = zeroed(sizeof *physical);
    *physical = (struct physical){memory, size, properties, .handles = 1};
    handle_add(physical, HANDLE_PHYSICAL);
    return (uintptr_t)physical;
}

static void release_if_unused(struct physical *physical) {
    if (physical->handles || physical->mappings)
        return;
    handle_remove(physical);
    memory_release(physical->memory);
    free(physical);
}

static struct physical *physical_of(CUmemGenericAllocationHandle handle) {
    struct physical *physical = (void *)handle;
    return handle_is(physical, HANDLE_PHYSICAL) && physical->handles ? physical : NULL;
}

static bool is_tile_pool(const struct physical *physical) {
    return physical->properties.allocFlags.usage & CU_MEM_CREATE_USAGE_TILE_POOL;
}

CUresult physical_bind(CUmemGenericAllocationHandle handle, size_t offset, size_t bytes,
                       struct place *place) {
    struct physical *physical = physical_of(handle);
    REQUIRE(physical && is_tile_pool(physical) && bytes <= physical->size &&
            offset <= physical->size - bytes);
    physical->mappings++;
    return ANSWER(place, ((struct place){physical->memory, offset}));
}

void physical_unbind(CUmemGenericAllocationHandle handle) {
    struct physical *physical = (void *)handle;
    physical->mappings--;
    release_if_unused(physical);
}

/* It needs no context. */
API(cuMemCreate)(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                 unsigned long long flags) {
    REQUIRE(handle && size && size % PAGE_BYTES == 0 && properties && !flags);
    REQUIRE(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
    if (properties->requestedHandleTypes & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        return CUDA_ERROR_NOT_SUPPORTED;
    int card;
    struct memory *memory;
    TRY(card_of_location(&properties->location, &card));
    TRY(memory_create(&memory, card, size));
    return ANSWER(handle, physical_new(memory, size, *properties));
}

API(cuMemRelease)(CUmemGenericAllocationHandle handle) {
    struct physical *physical = physical_of(handle);
    REQUIRE(physical);
    physical->handles--;
    release_if_unused(physical);
    return CUDA_SUCCESS;
}

API(cuMemRetainAllocationHandle)(CUmemGenericAllocationHandle *handle, void *address) {
    struct region *region = region_at((CUdeviceptr)address);
    REQUIRE(handle && region && region->kind == REGION_MAPPING);
    ((struct physical *)region->owner)->handles++;
    return ANSWER(handle, (uintptr_t)region->owner);
}

API(cuMemGetAllocationPropertiesFromHandle)(CUmemAllocationProp *properties,
                                            CUmemGenericAllocationHandle handle) {
    REQUIRE(physical_of(handle));
    return ANSWER(properties, physical_of(handle)->properties);
}

API(cuMemMap)(CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
              unsigned long long flags) {
    struct physical *physical = physical_of(handle);
    REQUIRE(physical && !is_tile_pool(physical) && size && size % PAGE_BYTES == 0 &&
            start % PAGE_BYTES == 0 && !flags);
    REQUIRE(size <= physical->size && reservation_around(start, size) && !region_overlapping(start, size));
    if (offset || size < physical->size)
        return CUDA_ERROR_NOT_SUPPORTED;
    physical->mappings++;
    region_add((struct region){start, size, REGION_MAPPING, physical->memory->card,
                               .place = {physical->memory, 0},
                               .flags = physical->properties.requestedHandleTypes, .owner = physical});
    return CUDA_SUCCESS;
}

/* The range must be whole mappings, with no gap. */
static CUresult check_whole_mappings(CUdeviceptr start, size_t size) {
    REQUIRE(size && size <= MAX_BYTES);
    for (CUdeviceptr at = start; at != start + size;) {
        struct region *region = region_at(at);
        REQUIRE(region && region->kind == REGION_MAPPING && region->start == at &&
                region->size <= start + size - at);
        at += region->size;
    }
    return CUDA_SUCCESS;
}

/* Host memory that the host has access to is really mapped there. */
static CUresult set_access(struct region *region, struct access access) {
    CUmemAccess_flags before = access_flags(region->access, HOST), after = access_flags(access, HOST);
    if (before && before != after)
        munmap((void *)region->start, region->size);
    region->access = access;
    if (!after || before == after)
        return CUDA_SUCCESS;
    int file = memory_open(region->place.memory, true);
    int protection = after == CU_MEM_ACCESS_FLAGS_PROT_READ ? PROT_READ : PROT_READ | PROT_WRITE;
    void *wanted = (void *)region->start;
    bool mapped = file >= 0 && ftruncate(file, region->size) == 0 &&
                  mmap(wanted, region->size, protection, MAP_SHARED | MAP_FIXED_NOREPLACE, file, 0) == wanted;
    if (file >= 0)
        close(file);
    if (!mapped)
        region->access = (struct access){0};
    return mapped ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}

API(cuMemUnmap)(CUdeviceptr start, size_t size) {
    TRY(check_whole_mappings(start, size));
    for (struct region *region; (region = region_overlapping(start, size));) {
        struct physical *physical = region->owner;
        set_access(region, (struct access){0});
        region_remove(region);
        physical->mappings--;
        release_if_unused(physical);
    }
    return CUDA_SUCCESS;
}

API(cuMemSetAccess)(CUdeviceptr start, size_t size, const CUmemAccessDesc *changes, size_t count) {
    REQUIRE(count);
    TRY(check_whole_mappings(start, size));
    for (struct region *region; size; start += region->size, size -= region->size) {
        region = region_at(start);
        struct access access = region->access;
        TRY(access_apply(&access, region->card, changes, count) ?: set_access(region, access));
    }
    return CUDA_SUCCESS;
}

API(cuMemGetAccess)(unsigned long long *flags, const CUmemLocation *location, CUdeviceptr address) {
    struct region *region = region_at(address);
    int card;
    REQUIRE(region && region->kind == REGION_MAPPING);
    return card_of_location(location, &card) ?: ANSWER(flags, access_flags(region->access, card));
}

API(cuMemExportToShareableHandle)(void *descriptor, CUmemGenericAllocationHandle handle,
                                  CUmemAllocationHandleType type, unsigned long long flags) {
    struct physical *physical = physical_of(handle);
    REQUIRE(descriptor && physical && !physical->memory->is_import && !flags);
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR &&
            physical->properties.requestedHandleTypes == type);
    TRY(memory_share(physical->memory, OBJECT_HANDLE));
    struct note note = {physical->size, physical->properties, physical->memory->blank};
    int exported = object_export(driver.machine, physical->memory->object, &note, sizeof note);
    return exported < 0 ? CUDA_ERROR_OPERATING_SYSTEM : ANSWER((int *)descriptor, exported);
}

API(cuMemImportFromShareableHandle)(CUmemGenericAllocationHandle *handle, void *descriptor,
                                    CUmemAllocationHandleType type) {
    REQUIRE(handle && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    struct note note;
    struct memory *memory;
    uint64_t object =
        object_of_descriptor(driver.machine, (intptr_t)descriptor, OBJECT_HANDLE, &note, sizeof note);
    REQUIRE(object);
    TRY(memory_import(&memory, object, note.blank));
    memory_count_import(memory, note.size);
    note.properties.location = location_of_card(memory->card);
    return ANSWER(handle, physical_new(memory, note.size, note.properties));
}
