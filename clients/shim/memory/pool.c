/* Locks are taken in this order: `growing`, `returning`, an arena's, the heap's, the account's. */
#include "memory/pool.h"

#include <stdlib.h>
#include <string.h>

#include "core/account.h"
#include "core/caller.h"
#include "core/capture.h"
#include "core/chore.h"
#include "core/keeper.h"

enum {
    ARENAS = 8,
    TIDY_MS = 50,      /* an empty slab goes back when two looks have found it so */
    BACK_OFF_MS = 1000 /* after trouble with a slab, blocks go direct for this long */
};

/* A block that was freed during a capture, when the context's work could not be waited for. */
struct deferred {
    struct deferred *next;
    CUdeviceptr address;
};

/* One for each context. Never freed, but used again as the context's record is. */
struct pool {
    struct arena arenas[ARENAS];
    struct heap heap;
    struct context *context;
    struct deferred *_Atomic deferred;
    pthread_mutex_t growing;
    uint64_t next_slab_ms;
    /* Held by whoever is giving slabs back, so that a trim can wait for the refund. */
    pthread_mutex_t returning;
};

static struct pool *_Atomic pools[MAX_CONTEXTS];
static _Atomic unsigned pool_count;

static bool tidy_all(void);
static struct chore tidying = {.step = tidy_all, .delay_ms = TIDY_MS};

static struct pool *make_pool(struct context *context) {
    struct pool *none = NULL, *pool = aligned_alloc(_Alignof(struct pool), sizeof *pool);
    if (!pool)
        return NULL;
    memset(pool, 0, sizeof *pool);
    pool->context = context;
    pthread_mutex_init(&pool->growing, NULL);
    pthread_mutex_init(&pool->returning, NULL);
    for (unsigned index = 0; index < ARENAS; index++)
        pool->arenas[index] = (struct arena){
            .heap = &pool->heap, .context = context, .number = context->index * ARENAS + index};
    if (!atomic_compare_exchange_strong(&pools[context->index], &none, pool))
        free(pool);
    for (unsigned count = pool_count; count <= context->index;)
        atomic_compare_exchange_weak(&pool_count, &count, context->index + 1);
    return pools[context->index];
}

static struct arena *lock_own_arena(struct pool *pool) {
    static _Thread_local unsigned own;
    static _Atomic unsigned moves;
    struct arena *arena = &pool->arenas[own];
    if (spin_try(&arena->lock))
        return arena;
    /* Meeting the tidying thread is no reason to move: each arena keeps pages of its own. */
    static _Thread_local unsigned collisions;
    if (++collisions % 64 == 0)
        arena = &pool->arenas[own = ++moves % ARENAS];
    spin_lock(&arena->lock);
    return arena;
}

static CUdeviceptr place(struct pool *pool, uint64_t bytes, struct page *fresh) {
    struct arena *arena = lock_own_arena(pool);
    CUdeviceptr address = arena_allocate(arena, bytes, fresh);
    spin_unlock(&arena->lock);
    return address;
}

static void drop_spares(struct pool *pool) {
    for (struct arena *arena = pool->arenas; arena < pool->arenas + ARENAS; arena++) {
        spin_lock(&arena->lock);
        arena_drop_spare(arena);
        spin_unlock(&arena->lock);
    }
}

static void defer(struct pool *pool, struct deferred *block) {
    block->next = pool->deferred;
    while (!atomic_compare_exchange_weak(&pool->deferred, &block->next, block)) {
    }
}

/* Needs `returning`. True if a capture still keeps some waiting. */
static bool recycle_deferred(struct pool *pool) {
    if (!pool->deferred || capture_underway())
        return pool->deferred != NULL;
    struct deferred *list = atomic_exchange(&pool->deferred, NULL);
    CUresult result = block_wait_for_work(pool->context);
    for (struct deferred *block = list, *next; block; block = next) {
        next = block->next;
        if (result != CUDA_SUCCESS) {
            defer(pool, block);
            continue;
        }
        struct page *extent = page_at(block->address);
        struct arena *arena = arena_lock_owner(extent);
        arena_recycle(arena, extent, block->address);
        spin_unlock(&arena->lock);
        free(block);
    }
    return result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

/* When empty slabs go back. Unmapping one might wait for the GPU and so spoil a stream capture, and
 * torch.cuda.graph empties the cache just before it begins one. So only a denial does not wait for its end.
 */
enum haste { PATIENTLY, SOON, BEFORE_A_DENIAL };

/* Needs `returning`. True if some remain. */
static bool release_empty(struct pool *pool, enum haste haste) {
    bool more = true, held_off = capture_hold_off();
    if (held_off || haste == BEFORE_A_DENIAL)
        slabs_release(heap_remove_empty(&pool->heap, haste == PATIENTLY, &more));
    if (held_off)
        capture_allow();
    return more;
}

/* Gives back what is unused. True if there will be more later. */
static bool tidy(struct pool *pool, enum haste haste) {
    bool more = false, waiting = false;
    pthread_mutex_lock(&pool->returning);
    if (pool->context->handle && !pool->context->ending) {
        bool entered = context_enter(pool->context);
        waiting = recycle_deferred(pool);
        drop_spares(pool);
        more = release_empty(pool, haste);
        context_leave(entered);
    } else {
        more = pool->context->handle != NULL; /* it may not end after all */
    }
    pthread_mutex_unlock(&pool->returning);
    return more || waiting;
}

static bool tidy_all(void) {
    bool again = false;
    for (unsigned index = 0; index < pool_count; index++)
        again |= pools[index] && tidy(pools[index], PATIENTLY);
    return again;
}

static unsigned next_slab_pages(struct pool *pool, unsigned block_pages) {
    struct gpu *gpu = pool->context->gpu;
    struct standing standing = account_standing(gpu);
    uint64_t used_bytes = gpu->own.used, unused_bytes = gpu->own.stranded + gpu->own.idle;
    struct situation now = {.block = block_pages,
                            .in_use =
                                used_bytes > unused_bytes ? (used_bytes - unused_bytes) / PAGE_BYTES : 0,
                            .job_pooled = standing.pooled_bytes / PAGE_BYTES,
                            .job_free = standing.free_bytes / PAGE_BYTES,
                            .job_limit = standing.limit_bytes / PAGE_BYTES};
    heap_describe(&pool->heap, &now);
    return (unsigned)policy_slab_pages(&now);
}

/* Needs `growing`. */
static struct page *grow(struct pool *pool, unsigned block_pages) {
    struct gpu *gpu = pool->context->gpu;
    bool may_ask = clock_ms() >= pool->next_slab_ms && link_is_answering();
    unsigned pages = may_ask ? next_slab_pages(pool, block_pages) : 0;
    if (!pages)
        return NULL;
    bool out_of_credit = false;
    struct slab *slab = slab_can_serve(gpu) ? slab_acquire(gpu, pages, &out_of_credit) : NULL;
    if (!slab && !out_of_credit)
        pool->next_slab_ms = clock_ms() + BACK_OFF_MS;
    return slab ? heap_take_from(&pool->heap, slab, block_pages) : NULL;
}

static CUdeviceptr place_in_new_slab(struct pool *pool, uint64_t bytes) {
    unsigned pages = (unsigned)(round_up(bytes, PAGE_BYTES) / PAGE_BYTES);
    pthread_mutex_lock(&pool->growing);
    drop_spares(pool);
    struct page *extent = heap_take(&pool->heap, pages);
    if (!extent) {
        tidy(pool, SOON); /* empty slabs that do not suit this block would only raise the peak */
        if (!(extent = heap_take(&pool->heap, pages)) && !(extent = grow(pool, pages)))
            heap_count_direct(&pool->heap, bytes > SMALL_BYTES ? pages : 0);
    }
    pthread_mutex_unlock(&pool->growing);
    return extent ? place(pool, bytes, extent) : 0;
}

bool pool_allocate(struct context *context, uint64_t bytes, CUdeviceptr *address) {
    struct pool *pool = pools[context->index];
    /* Where no more slabs are to be had, those that the process has still serve. */
    bool may_grow = context->gpu->pools && !context->adopted;
    if (!pool && !may_grow)
        return false;
    if (context->gpu->only_pytorch && !caller_is_pytorchs_cache())
        return false;
    if (!pool && !(pool = make_pool(context)))
        return false;
    if (bytes > WIRE_MAX_SLAB_BYTES) {
        tidy(pool, SOON);
        return false;
    }
    CUdeviceptr placed = place(pool, bytes, NULL);
    if (!placed && may_grow)
        placed = place_in_new_slab(pool, bytes);
    if (placed)
        *address = placed;
    return placed;
}

CUresult pool_free(struct page *page, CUdeviceptr address) {
    struct arena *arena = page->arena;
    if (!arena)
        return CUDA_ERROR_INVALID_VALUE;
    arena_prefetch(page, address);
    struct deferred *later = NULL;
    CUresult result = block_wait_for_work(arena->context);
    if (result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED && (later = malloc(sizeof *later)))
        later->address = address;
    else if (result != CUDA_SUCCESS)
        return result;

    bool was_live = false, is_untidy = false;
    if ((arena = arena_lock_owner(page))) {
        was_live = arena_retire(page, address);
        if (was_live && later)
            defer(pools[arena->context->index], later);
        is_untidy = was_live && (later || arena_recycle(arena, page, address));
        spin_unlock(&arena->lock);
    }
    if (is_untidy)
        chore_start(&tidying);
    if (!was_live)
        free(later);
    return was_live ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

bool pool_find(struct page *page, CUdeviceptr address, struct block *block) {
    struct page *extent = page->arena ? page : heap_extent_of(page);
    struct arena *arena = extent ? arena_lock_owner(extent) : NULL;
    if (!arena)
        return false;
    bool found = arena_find(extent, address, block);
    spin_unlock(&arena->lock);
    return found;
}

static struct pool *pool_on(struct gpu *gpu, unsigned index) {
    struct context *context = context_at(index);
    return context && context->gpu == gpu ? pools[index] : NULL;
}

static void trim_pools(struct gpu *gpu) {
    for (unsigned index = 0; index < pool_count; index++) {
        struct pool *pool = pool_on(gpu, index);
        if (pool)
            tidy(pool, BEFORE_A_DENIAL);
    }
}

/* Spares in several arenas can together keep a slab from counting as empty. */
static bool refresh_pools(struct gpu *gpu) {
    for (unsigned index = 0; index < pool_count; index++) {
        struct pool *pool = pool_on(gpu, index);
        if (pool)
            drop_spares(pool);
    }
    return false;
}

/* `ending` is set, so once this has the lock no other thread enters the context. */
static void return_empty_slabs(struct context *context) {
    struct pool *pool = pools[context->index];
    if (!pool)
        return;
    bool more;
    pthread_mutex_lock(&pool->returning);
    bool entered = context_enter(context);
    drop_spares(pool);
    slabs_release(heap_remove_empty(&pool->heap, false, &more));
    context_leave(entered);
    pthread_mutex_unlock(&pool->returning);
}

static void return_all_slabs(struct context *context) {
    struct pool *pool = pools[context->index];
    if (!pool)
        return;
    bool more;
    pthread_mutex_lock(&pool->returning);
    for (struct deferred *block = atomic_exchange(&pool->deferred, NULL), *next; block; block = next) {
        next = block->next;
        free(block);
    }
    for (unsigned index = 0; index < ARENAS; index++) {
        spin_lock(&pool->arenas[index].lock);
        arena_clear(&pool->arenas[index]);
    }
    heap_clear(&pool->heap, arena_clear_extent);
    for (unsigned index = 0; index < ARENAS; index++)
        spin_unlock(&pool->arenas[index].lock);
    slabs_release(heap_remove_empty(&pool->heap, false, &more));
    pthread_mutex_unlock(&pool->returning);
}

static void forget_pools(void) {
    memset(pools, 0, pool_count * sizeof *pools);
    pool_count = 0;
}

KEEPER(.trim = trim_pools, .refresh = refresh_pools, .context_ending = return_empty_slabs,
       .context_ended = return_all_slabs, .forked = forget_pools)
