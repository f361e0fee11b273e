/* What each address in use is, and what a program can ask about a pointer. */
#include "driver.h"

#include <search.h>

static void *regions;

/* Regions never overlap, so one that does is the one being looked for. */
static int compare(const void *one, const void *other) {
    const struct region *a = one, *b = other;
    return a->start + a->size <= b->start ? -1 : b->start + b->size <= a->start;
}

bool region_is_managed(const struct region *region) {
    return region->kind == REGION_MANAGED ||
           (region->kind == REGION_POOLED && region->place.memory->is_managed);
}

bool region_reaches_host(const struct region *region) {
    return region->kind >= REGION_MANAGED || region_is_managed(region) ||
           (region->kind == REGION_POOLED && region->card == HOST);
}

struct region *region_add(struct region wanted) {
    struct region *region = zeroed(sizeof *region);
    *region = wanted;
    region->id = machine_serial(driver.machine);
    tsearch(region, &regions, compare);
    return region;
}

void region_remove(struct region *region) {
    tdelete(region, &regions, compare);
    free(region);
}

struct region *region_overlapping(CUdeviceptr start, size_t size) {
    struct region **found = tfind(&(struct region){.start = start, .size = size}, &regions, compare);
    return found ? *found : NULL;
}

struct region *region_at(CUdeviceptr address) {
    static struct region block;
    return block_describe(address, &block) ? &block : region_overlapping(address, 1);
}

static struct {
    CUcontext context;
    struct region **found;
    size_t count;
} search;

static void collect(const void *node, VISIT visit, UNUSED int depth) {
    struct region *region = *(struct region *const *)node;
    if ((visit == postorder || visit == leaf) && region->context == search.context)
        APPEND(search.found, search.count, region);
}

void regions_end(CUcontext context) {
    search.context = context;
    twalk(regions, collect);
    while (search.count) {
        struct region *region = search.found[--search.count];
        if (region->kind == REGION_IPC)
            ipc_region_close(region);
        else if (region->kind == REGION_BLOCK)
            narrow_region_free(region);
        else
            host_region_free(region);
    }
}

static bool found_peer;

static void look_for_peer(const void *node, UNUSED VISIT visit, UNUSED int depth) {
    const struct region *region = *(struct region *const *)node;
    struct access access = region->kind == REGION_POOLED ? pool_access(region->owner) : region->access;
    found_peer |= (access.read & ~access_bit(region->card)) != 0;
}

bool regions_reach_peers(void) {
    found_peer = false;
    twalk(regions, look_for_peer);
    return found_peer;
}

static struct range {
    CUdeviceptr start, end;
} *ranges;
static size_t range_count;

CUdeviceptr range_take(size_t size, size_t alignment, CUdeviceptr wanted) {
    if (size > MAX_BYTES || alignment > MAX_BYTES)
        return 0;
    bool possible = wanted >= RANGES_START && wanted < RANGES_END;
    CUdeviceptr start = round_up(possible ? wanted : RANGES_START, alignment);
    size_t at = 0;
    for (; at < range_count && start + size > ranges[at].start; at++)
        start = MAX(start, round_up(ranges[at].end, alignment));
    if (start + size > RANGES_END)
        return possible ? range_take(size, alignment, 0) : 0;
    ranges = resized(ranges, range_count + 1, sizeof *ranges);
    memmove(ranges + at + 1, ranges + at, (range_count++ - at) * sizeof *ranges);
    ranges[at] = (struct range){start, start + size};
    return start;
}

void range_return(CUdeviceptr start) {
    size_t at = 0;
    while (ranges[at].start != start)
        at++;
    memmove(ranges + at, ranges + at + 1, (--range_count - at) * sizeof *ranges);
}

API(cuMemGetAddressRange_v2)(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
    CURRENT_CONTEXT(context);
    struct region *region = region_at(address);
    if (!region)
        return CUDA_ERROR_NOT_FOUND;
    OPTIONAL(start, region->start);
    OPTIONAL(size, region->size);
    return CUDA_SUCCESS;
}

static CUresult read_attribute(const struct region *region, CUdeviceptr address,
                               CUpointer_attribute attribute, void *value) {
    bool on_host = region_reaches_host(region);
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        return ANSWER((CUcontext *)value, region->context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        return ANSWER((unsigned *)value, !address               ? 0
                                         : region->card == HOST ? CU_MEMORYTYPE_HOST
                                                                : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        return ANSWER((CUdeviceptr *)value, address);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        return ANSWER((void **)value, on_host ? (void *)address : NULL);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return ANSWER((int *)value, !address               ? CU_DEVICE_INVALID
                                    : region->card != HOST ? device_of_card(region->card)
                                    : region->context      ? region->context->device
                                                           : 0);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
        return ANSWER((uint64_t *)value, region->id);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        return ANSWER((CUdeviceptr *)value, region->start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        return ANSWER((size_t *)value, region->size);
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
        return ANSWER((CUdeviceptr *)value,
                      on_host ? region->start : region->start / PAGE_BYTES * PAGE_BYTES);
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
        return ANSWER((size_t *)value, on_host ? region->size : round_up(region->size, PAGE_BYTES));
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        return ANSWER((CUmemoryPool *)value, region->kind == REGION_POOLED ? region->owner : NULL);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        return ANSWER((unsigned *)value, region->kind >= REGION_MANAGED ? 0 : region->flags);
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
        return ANSWER((unsigned *)value, address ? CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        return ANSWER((unsigned *)value, region_is_managed(region));
    /* The header calls these booleans, and callers pass anything from a bool to an int. */
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        return ANSWER((bool *)value, address && region->kind == REGION_BLOCK);
    case CU_POINTER_ATTRIBUTE_MAPPED:
        return ANSWER((bool *)value, address != 0);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
    case CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE:
        return ANSWER((bool *)value, false);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

API(cuPointerGetAttribute)(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    struct region *region = region_at(address);
    REQUIRE(region && (attribute != CU_POINTER_ATTRIBUTE_HOST_POINTER || region_reaches_host(region)));
    return read_attribute(region, address, attribute, value);
}

/* This one answers with empty values for an address that CUDA does not know. */
API(cuPointerGetAttributes)(unsigned count, CUpointer_attribute *attributes, void **values,
                            CUdeviceptr address) {
    REQUIRE(count && attributes && values);
    struct region *region = region_at(address), nothing = {0};
    for (unsigned at = 0; at < count; at++)
        TRY(read_attribute(region ?: &nothing, region ? address : 0, attributes[at], values[at]));
    return CUDA_SUCCESS;
}
