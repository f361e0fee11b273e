/* Stream-ordered pools. A pool takes chunks from the card as it grows. One that cannot be shared gives
 * them back when trimmed, and above its threshold at a synchronisation. One that can never does. */
#include "pools.h"

#include <sys/mman.h>

#define WINDOW_STEP_BYTES ((size_t)1024 * MIB)

CUmemoryPool all_pools;
/* The pools of one location and type. */
static struct home {
    CUmemoryPool default_pool, current_pool;
} pinned_homes[MAX_GPUS + 1], managed_homes[MAX_GPUS + 1], managed_nowhere; /* by card + 1 */
static size_t address_space_used;

size_t pool_uncapped_window(int card) {
    return round_up(2 * driver.machine->state->cards[MAX(card, 0)].total_bytes, PAGE_BYTES);
}

CUresult pools_take_graph_window(int card) {
    static bool taken[MAX_GPUS];
    size_t bytes = taken[card] ? 0 : pool_uncapped_window(card);
    if (address_space_used + bytes > (size_t)SWITCH(ADDRESS_SPACE_BYTES))
        return CUDA_ERROR_OUT_OF_MEMORY;
    address_space_used += bytes;
    taken[card] = true;
    return CUDA_SUCCESS;
}

static bool reaches_host(const struct memory *memory) {
    return memory->card == HOST || memory->is_managed;
}

CUresult pool_open(CUmemoryPool *opened, struct CUmemPoolHandle_st wanted) {
    if (address_space_used + wanted.window_bytes > (size_t)SWITCH(ADDRESS_SPACE_BYTES) ||
        !(wanted.start = reaches_host(wanted.memory) ? memory_map(wanted.memory, wanted.span_bytes)
                                                     : range_take(wanted.span_bytes, PAGE_BYTES, 0))) {
        memory_release(wanted.memory);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    address_space_used += wanted.window_bytes;
    wanted.access.read = wanted.access.write = access_bit(wanted.memory->card);
    wanted.reuse_policies[0] = wanted.reuse_policies[1] = wanted.reuse_policies[2] = 1;
    wanted.next = all_pools;
    *opened = all_pools = memcpy(zeroed(sizeof wanted), &wanted, sizeof wanted);
    handle_add(all_pools, HANDLE_POOL);
    return CUDA_SUCCESS;
}

static void close_pool(CUmemoryPool pool) {
    CUmemoryPool *link = &all_pools;
    while (*link != pool)
        link = &(*link)->next;
    *link = pool->next;
    driver.unsettled -= pool->unsettled;
    address_space_used -= pool->window_bytes;
    if (reaches_host(pool->memory))
        munmap((void *)pool->start, pool->span_bytes);
    else
        range_return(pool->start);
    memory_release(pool->memory);
    free(pool->extents);
    free(pool);
}

/* Managed memory may have no location, and then its card is HOST too. */
static CUresult find_home(const CUmemPoolProps *properties, struct home **home, int *card) {
    bool managed = properties->allocType == CU_MEM_ALLOCATION_TYPE_MANAGED;
    REQUIRE(managed || properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
    *card = HOST;
    *home = &managed_nowhere;
    if (managed && properties->location.type == CU_MEM_LOCATION_TYPE_NONE)
        return CUDA_SUCCESS;
    TRY(card_of_location(&properties->location, card));
    *home = &(managed ? managed_homes : pinned_homes)[*card + 1];
    return CUDA_SUCCESS;
}

static struct home *home_of(CUmemoryPool pool) {
    struct home *home = NULL;
    int card;
    find_home(&pool->properties, &home, &card);
    return home;
}

API(cuMemPoolCreate)(CUmemoryPool *created, const CUmemPoolProps *properties) {
    REQUIRE(created && properties && properties->maxSize <= MAX_BYTES);
    TRY(capture_check_unsafe());
    struct home *home;
    int card;
    TRY(find_home(properties, &home, &card));
    bool managed = properties->allocType == CU_MEM_ALLOCATION_TYPE_MANAGED;
    REQUIRE(!managed || !(properties->handleTypes || properties->maxSize));
    if (properties->handleTypes) {
        if (properties->handleTypes != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
            SWITCH(POOL_IPC) == POOL_IPC_ABSENT)
            return CUDA_ERROR_NOT_SUPPORTED;
        REQUIRE(SWITCH(POOL_IPC) == POOL_IPC_WORKS && properties->location.type != CU_MEM_LOCATION_TYPE_HOST);
    }
    struct CUmemPoolHandle_st pool = {.properties = *properties, .chunk_bytes = SWITCH(POOL_CHUNK_BYTES)};
    pool.max_bytes = round_up(properties->maxSize ?: pool_uncapped_window(card), pool.chunk_bytes);
    pool.span_bytes = pool.window_bytes =
        properties->maxSize ? round_up(pool.max_bytes, WINDOW_STEP_BYTES) : pool.max_bytes;
    TRY(memory_create(&pool.memory, card, 0));
    pool.memory->is_pooled = true;
    if (managed) {
        pool.memory->is_managed = true;
        pool.memory->blank = 0; /* the host reads the file as it is */
    }
    return pool_open(created, pool);
}

static size_t index_from(CUmemoryPool pool, size_t offset) {
    size_t low = 0, high = pool->extent_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (pool->extents[middle].offset < offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct extent *pool_extent_at(CUmemoryPool pool, size_t offset) {
    size_t at = index_from(pool, offset);
    return at < pool->extent_count && pool->extents[at].offset == offset ? &pool->extents[at] : NULL;
}

/* With `extra`, if it has a size. Extents may overlap it. */
static size_t chunks_touched(CUmemoryPool pool, struct extent extra) {
    size_t count = 0, next_chunk = 0;
    for (size_t at = 0; at < pool->extent_count || extra.size;) {
        struct extent extent = extra;
        if (extra.size && (at == pool->extent_count || extra.offset < pool->extents[at].offset))
            extra.size = 0;
        else
            extent = pool->extents[at++];
        size_t first = MAX(extent.offset / pool->chunk_bytes, next_chunk);
        next_chunk = MAX(next_chunk, (extent.offset + extent.size - 1) / pool->chunk_bytes + 1);
        count += next_chunk - MIN(first, next_chunk);
    }
    return count;
}

size_t pool_chunks_touched(CUmemoryPool pool) {
    return chunks_touched(pool, (struct extent){0});
}

static void retire_frees(CUmemoryPool pool) {
    size_t kept = 0;
    for (size_t at = 0; at < pool->extent_count; at++)
        if (!pool->extents[at].freed || !mark_passed(pool->extents[at].mark))
            pool->extents[kept++] = pool->extents[at];
    pool->extent_count = kept;
}

static bool trim(CUmemoryPool pool, size_t keep_bytes) {
    retire_frees(pool);
    if (pool->properties.handleTypes || keep_bytes >= pool->reserved)
        return false;
    size_t bytes =
        MAX(pool_chunks_touched(pool) * pool->chunk_bytes, round_up(keep_bytes, pool->chunk_bytes));
    if (bytes >= pool->reserved)
        return false;
    memory_resize(pool->memory, pool->reserved = bytes);
    size_t end = 0;
    for (size_t at = 0; at <= pool->extent_count; at++) {
        struct extent next =
            at < pool->extent_count ? pool->extents[at] : (struct extent){.offset = pool->span_bytes};
        if (next.offset - end >= pool->chunk_bytes)
            memory_discard(pool->memory, end, next.offset - end);
        end = next.offset + next.size;
    }
    return true;
}

/* While it is, the next synchronisation has something to do. */
static void set_unsettled(CUmemoryPool pool, bool unsettled) {
    driver.unsettled += unsettled - pool->unsettled;
    pool->unsettled = unsettled;
}

void pools_settle(void) {
    for (CUmemoryPool pool = all_pools, next; pool; pool = next) {
        next = pool->next;
        if (!pool->unsettled)
            continue;
        trim(pool, pool->release_threshold);
        bool waiting = false;
        for (size_t at = 0; at < pool->extent_count; at++)
            waiting |= pool->extents[at].freed;
        set_unsettled(pool, waiting);
        if (pool->destroyed && !pool->extent_count)
            close_pool(pool);
    }
}

static CUmemoryPool growing; /* which must not be asked to yield to itself */

bool pools_yield(int card) {
    bool released = false;
    for (CUmemoryPool pool = all_pools; pool; pool = pool->next)
        if (pool != growing && pool->memory->card == card)
            released |= trim(pool, 0);
    return released;
}

struct region *pool_place(CUmemoryPool pool, struct extent extent) {
    size_t at = index_from(pool, extent.offset), past = at, end = extent.offset + extent.size;
    while (past < pool->extent_count && pool->extents[past].offset + pool->extents[past].size <= end)
        past++; /* freed ones, which it covers */
    if (past < pool->extent_count && pool->extents[past].offset < end) {
        pool->extents[past].size -= end - pool->extents[past].offset;
        pool->extents[past].offset = end;
    }
    size_t following = pool->extent_count - past;
    pool->extents = resized(pool->extents, pool->extent_count + 1, sizeof extent);
    memmove(pool->extents + at + 1, pool->extents + past, following * sizeof extent);
    pool->extents[at] = extent;
    pool->extent_count = at + 1 + following;
    pool->used += extent.size;
    pool->used_high = MAX(pool->used_high, pool->used);
    pool->reserved_high = MAX(pool->reserved_high, pool->reserved);
    return region_add((struct region){pool->start + extent.offset, extent.size, REGION_POOLED,
                                      pool->memory->card, .place = {pool->memory, extent.offset},
                                      .flags = pool->properties.handleTypes, .owner = pool});
}

/* The first gap. What this stream has freed is one already, and with `anyones` so is what others have. */
static CUresult grow_for(CUmemoryPool pool, struct extent *wanted, CUstream stream, bool anyones) {
    wanted->offset = 0;
    for (struct extent *at = pool->extents; at < pool->extents + pool->extent_count; at++) {
        if (at->offset >= wanted->offset + wanted->size)
            break;
        if (!at->freed || !(anyones || at->mark.stream == stream))
            wanted->offset = round_up(at->offset + at->size, 512);
    }
    size_t bytes = MAX(chunks_touched(pool, *wanted) * pool->chunk_bytes, pool->reserved);
    if (wanted->offset + wanted->size > pool->span_bytes || bytes > pool->max_bytes)
        return CUDA_ERROR_OUT_OF_MEMORY;
    growing = pool;
    CUresult result = memory_resize(pool->memory, bytes);
    growing = NULL;
    if (result)
        return result;
    pool->reserved = bytes;
    for (struct extent *at = pool->extents; anyones && at < pool->extents + pool->extent_count; at++)
        if (at->freed)
            stream_await(stream, at->mark);
    return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream stream) {
    REQUIRE(address && !pool->is_imported);
    if (!size)
        return ANSWER(address, 0);
    if (stream->capture) {
        CUgraphNodeParams node = {.type = CU_GRAPH_NODE_TYPE_MEM_ALLOC,
                                  .alloc = {.poolProps = pool->properties, .bytesize = size}};
        return capture_add(stream, &node) ?: ANSWER(address, node.alloc.dptr);
    }
    if (size > MAX_BYTES)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (pool->memory->is_managed && pool->memory->card == HOST) /* like all managed memory, it costs a card */
        pool->memory->card = stream->context->card;
    retire_frees(pool);
    struct extent extent = {.size = size};
    if (grow_for(pool, &extent, stream, false))
        TRY(grow_for(pool, &extent, stream, pool->reuse_policies[2]));
    if (pool->properties.handleTypes) /* only an importer could tell that it is not done yet */
        extent.mark = stream_queue(stream, (struct work){0});
    return ANSWER(address, pool_place(pool, extent)->start);
}

void pool_free(struct region *region, CUstream stream) {
    CUmemoryPool pool = region->owner;
    struct extent *extent = pool_extent_at(pool, region->place.offset);
    region_remove(region);
    if (extent->exported)
        pool_withdraw(pool, extent);
    extent->freed = true;
    extent->mark = stream ? stream_queue(stream, (struct work){0}) : (struct mark){0};
    pool->used -= extent->size;
    set_unsettled(pool, true);
    retire_frees(pool);
    if (pool->destroyed && !pool->extent_count)
        close_pool(pool);
}

static CUresult default_pool(CUmemoryPool *pool, CUmemPoolProps properties) {
    struct home *home;
    int card;
    TRY(find_home(&properties, &home, &card));
    if (!home->default_pool) {
        CUstreamCaptureMode mode = thread.capture_mode;
        thread.capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        CUresult result = sim_cuMemPoolCreate(&home->default_pool, &properties);
        thread.capture_mode = mode;
        TRY(result);
        home->default_pool->is_default = true;
    }
    return ANSWER(pool, home->default_pool);
}

static CUresult current_pool(CUmemoryPool *pool, CUmemPoolProps properties) {
    struct home *home;
    int card;
    TRY(find_home(&properties, &home, &card));
    return home->current_pool ? ANSWER(pool, home->current_pool) : default_pool(pool, properties);
}

static CUresult make_current(CUmemoryPool pool, CUmemPoolProps properties) {
    struct home *home;
    int card;
    TRY(find_home(&properties, &home, &card));
    REQUIRE(handle_is(pool, HANDLE_POOL) && !pool->is_imported && home_of(pool) == home);
    home->current_pool = pool;
    return CUDA_SUCCESS;
}

static CUmemPoolProps of_device(CUdevice device) {
    return (CUmemPoolProps){.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                            .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}};
}

API(cuMemAllocFromPoolAsync)(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream stream) {
    TRY(stream_use(&stream));
    REQUIRE(handle_is(pool, HANDLE_POOL));
    return allocate(address, size, pool, stream);
}

API(cuMemAllocAsync)(CUdeviceptr *address, size_t size, CUstream stream) {
    CUmemoryPool pool;
    return stream_use(&stream) ?: current_pool(&pool, of_device(stream->context->device)) ?: allocate(address, size, pool, stream);
}

API(cuDeviceGetDefaultMemPool)(CUmemoryPool *pool, CUdevice device) {
    return default_pool(pool, of_device(device));
}

API(cuDeviceGetMemPool)(CUmemoryPool *pool, CUdevice device) {
    return current_pool(pool, of_device(device));
}

API(cuDeviceSetMemPool)(CUdevice device, CUmemoryPool pool) {
    return make_current(pool, of_device(device));
}

API(cuMemGetDefaultMemPool)(CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type) {
    REQUIRE(location);
    return default_pool(pool, (CUmemPoolProps){.allocType = type, .location = *location});
}

API(cuMemGetMemPool)(CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type) {
    REQUIRE(location);
    return current_pool(pool, (CUmemPoolProps){.allocType = type, .location = *location});
}

API(cuMemSetMemPool)(CUmemLocation *location, CUmemAllocationType type, CUmemoryPool pool) {
    REQUIRE(location);
    return make_current(pool, (CUmemPoolProps){.allocType = type, .location = *location});
}

static CUresult check_pool(CUmemoryPool pool) {
    REQUIRE(handle_is(pool, HANDLE_POOL));
    return capture_check_unsafe();
}

/* It returns at once, and the memory goes back with the last allocation. */
CUresult pool_destroy(CUmemoryPool pool) {
    TRY(check_pool(pool));
    REQUIRE(!pool->is_default);
    if (pool->is_imported && --pool->imports)
        return CUDA_SUCCESS;
    if (home_of(pool)->current_pool == pool)
        home_of(pool)->current_pool = NULL;
    handle_remove(pool);
    pool->destroyed = true;
    retire_frees(pool);
    if (!pool->extent_count)
        close_pool(pool);
    return CUDA_SUCCESS;
}

API(cuMemPoolTrimTo)(CUmemoryPool pool, size_t keep_bytes) {
    TRY(check_pool(pool));
    trim(pool, keep_bytes);
    return CUDA_SUCCESS;
}

API(cuMemPoolGetAttribute)(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    TRY(check_pool(pool));
    switch (attribute) {
    case CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES ... CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES:
        return ANSWER((int *)value, pool->reuse_policies[attribute - 1]);
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD:
        return ANSWER((uint64_t *)value, pool->release_threshold);
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT:
        return ANSWER((uint64_t *)value, pool->reserved);
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH:
        return ANSWER((uint64_t *)value, pool->reserved_high);
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT:
        return ANSWER((uint64_t *)value, pool->used);
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH:
        return ANSWER((uint64_t *)value, pool->used_high);
#if CUDA_VERSION >= 13020
    case CU_MEMPOOL_ATTR_ALLOCATION_TYPE:
        return ANSWER((CUmemAllocationType *)value, pool->properties.allocType);
    case CU_MEMPOOL_ATTR_EXPORT_HANDLE_TYPES:
        return ANSWER((CUmemAllocationHandleType *)value,
                      pool->is_imported ? 0 : pool->properties.handleTypes);
    case CU_MEMPOOL_ATTR_LOCATION_ID:
        return ANSWER((int *)value, pool->properties.location.id);
    case CU_MEMPOOL_ATTR_LOCATION_TYPE:
        return ANSWER((CUmemLocationType *)value, pool->properties.location.type);
    case CU_MEMPOOL_ATTR_MAX_POOL_SIZE:
        return ANSWER((uint64_t *)value, pool->is_imported ? pool->window_bytes : pool->max_bytes);
#endif
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

API(cuMemPoolSetAttribute)(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    TRY(check_pool(pool));
    REQUIRE(value);
    switch (attribute) {
    case CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES ... CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES:
        pool->reuse_policies[attribute - 1] = *(int *)value != 0;
        return CUDA_SUCCESS;
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD:
        pool->release_threshold = *(uint64_t *)value;
        set_unsettled(pool, true);
        return CUDA_SUCCESS;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH:
        REQUIRE(*(uint64_t *)value == 0);
        pool->reserved_high = pool->reserved;
        return CUDA_SUCCESS;
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH:
        REQUIRE(*(uint64_t *)value == 0);
        pool->used_high = pool->used;
        return CUDA_SUCCESS;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

struct access pool_access(CUmemoryPool pool) {
    return pool->access;
}

API(cuMemPoolSetAccess)(CUmemoryPool pool, const CUmemAccessDesc *changes, size_t count) {
    TRY(check_pool(pool));
    struct access access = pool->access;
    TRY(access_apply(&access, pool->memory->card, changes, count));
    if (!(access.write & access_bit(pool->memory->card)))
        return CUDA_ERROR_INVALID_DEVICE; /* its own card always has access */
    pool->access = access;
    return CUDA_SUCCESS;
}

API(cuMemPoolGetAccess)(CUmemAccess_flags *flags, CUmemoryPool pool, CUmemLocation *location) {
    int card;
    return check_pool(pool) ?: card_of_location(location, &card) ?: ANSWER(flags, access_flags(pool->access, card));
}
