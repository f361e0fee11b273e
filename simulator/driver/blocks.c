/* cuMemAlloc and cuMemFree.
 *
 * As on a real card, a block over 1 MiB takes whole 2 MiB pages, and smaller ones share a page, which
 * goes back with the last of them. Addresses come in zones, each for one power of two, so that finding
 * a block is arithmetic. In `fast` mode each thread has a heap of its own and takes no other lock.
 */
#include "driver.h"

#include <sched.h>

enum { MIN_SHIFT = 9, PAGE_SHIFT = 21, ZONE_SHIFT = 28, MAX_SHIFT = 40 };
enum { ZONES = (RANGES_START - BLOCKS_START) >> ZONE_SHIFT };

/* Whole pages: a large block, or a page that small ones share. */
struct block {
    CUdeviceptr start;
    size_t size; /* 0: free */
    uint64_t id;
    struct block *next; /* among the free, or the shared pages that have room */
    struct memory *memory;
    CUcontext context;
    struct page *page;
};

struct page {
    struct block **link;
    uint16_t live, ever_used, first_free; /* the last counts from 1 */
    struct slot {                         /* small, so that 100,000 of them stay in the cache */
        uint32_t size;                    /* 0: free */
        uint16_t next_free, uses;
    } slots[];
};

struct zone {
    CUdeviceptr start;
    int shift, heap;
    size_t count;
    struct block blocks[];
};

static struct heap {
    alignas(128) atomic_flag busy;
    uint64_t last_id;
    struct block *free[MAX_SHIFT + 1];
} heaps[LANES + 1]; /* the first is used under the driver's lock, and charged through the ledger */

static struct zone *_Atomic zones[ZONES];
static atomic_size_t zones_taken;

static void heap_lock(int heap) {
    while (atomic_flag_test_and_set_explicit(&heaps[heap].busy, memory_order_acquire))
        sched_yield();
}

static void heap_unlock(int heap) {
    atomic_flag_clear_explicit(&heaps[heap].busy, memory_order_release);
}

static bool add_zone(int heap, int shift) {
    int step = MAX(shift, PAGE_SHIFT);
    size_t span = (size_t)1 << MAX(step - ZONE_SHIFT, 0), count = (size_t)1 << MAX(ZONE_SHIFT - step, 0);
    size_t first = atomic_fetch_add(&zones_taken, span);
    if (first + span > ZONES)
        return false;
    struct zone *zone = zeroed(sizeof *zone + count * sizeof *zone->blocks);
    *zone = (struct zone){BLOCKS_START + (first << ZONE_SHIFT), shift, heap, count};
    while (count--) {
        struct block *block = &zone->blocks[count];
        *block = (struct block){.start = zone->start + (count << step), .next = heaps[heap].free[shift]};
        heaps[heap].free[shift] = block;
    }
    while (span--)
        zones[first + span] = zone;
    return true;
}

static struct zone *zone_at(CUdeviceptr address) {
    return address >= BLOCKS_START && address < RANGES_START ? zones[(address - BLOCKS_START) >> ZONE_SHIFT]
                                                             : NULL;
}

static struct block *block_at(struct zone *zone, CUdeviceptr address) {
    return &zone->blocks[(address - zone->start) >> MAX(zone->shift, PAGE_SHIFT)];
}

/* What the program was given. Its size is 0 if there is nothing at the address. */
struct piece {
    CUdeviceptr start;
    size_t size;
    struct slot *slot;
};

static inline struct piece piece_at(struct zone *zone, struct block *block, CUdeviceptr address) {
    if (!block->size || !block->page)
        return (struct piece){block->start, block->size, NULL};
    size_t index = (address - block->start) >> zone->shift;
    struct slot *slot = &block->page->slots[index];
    return (struct piece){block->start + (index << zone->shift), slot->size, slot};
}

static bool lane_add(int heap, int card, int64_t bytes) {
    _Atomic int64_t *held = &driver.machine->state->lanes[index_of(driver.process)][heap - 1].held[card];
    int64_t after = atomic_load_explicit(held, memory_order_relaxed) + bytes;
    if (bytes > 0 && after + own_account(card)->held > ledger_capacity(driver.machine, card))
        return false;
    atomic_store_explicit(held, after, memory_order_relaxed);
    return true;
}

static struct block *take_pages(int heap, CUcontext context, int shift, size_t size) {
    size_t bytes = round_up(size, PAGE_BYTES);
    struct memory *memory = NULL; /* in a lane, made only when the bytes are first used */
    if (heap ? !lane_add(heap, context->card, bytes) : memory_create(&memory, context->card, bytes))
        return NULL;
    if (!heaps[heap].free[shift] && !add_zone(heap, shift)) {
        heap ? (void)lane_add(heap, context->card, -bytes) : memory_release(memory);
        return NULL;
    }
    struct block *block = heaps[heap].free[shift];
    heaps[heap].free[shift] = block->next;
    block->size = size;
    block->context = context;
    block->memory = memory;
    block->id = ++heaps[heap].last_id * (LANES + 1) + heap;
    return block;
}

static void open_page(struct block **list, struct block *block) {
    if ((block->next = *list))
        block->next->page->link = &block->next;
    block->page->link = list;
    *list = block;
}

static void close_page(struct block *block) {
    if ((*block->page->link = block->next))
        block->next->page->link = block->page->link;
}

static CUdeviceptr take_slot(int heap, CUcontext context, int shift, size_t size) {
    struct block **list = &context->open_pages[heap][shift - MIN_SHIFT], *block = *list;
    if (!block) {
        if (!(block = take_pages(heap, context, shift, PAGE_BYTES)))
            return 0;
        if (!block->page)
            block->page = zeroed(sizeof *block->page + (PAGE_BYTES >> shift) * sizeof(struct slot));
        block->page->ever_used = block->page->first_free = 0;
        open_page(list, block);
    }
    struct page *page = block->page;
    size_t index = page->first_free ? page->first_free - 1 : page->ever_used++;
    if (page->first_free)
        page->first_free = page->slots[index].next_free;
    page->slots[index].size = size;
    page->slots[index].uses++;
    if (++page->live == PAGE_BYTES >> shift)
        close_page(block);
    return block->start + (index << shift);
}

static CUresult allocate(int heap, CUcontext context, CUdeviceptr *address, size_t size) {
    REQUIRE(address && size);
    if (size > (size_t)1 << MAX_SHIFT)
        return CUDA_ERROR_OUT_OF_MEMORY;
    int shift = size <= 1 << MIN_SHIFT ? MIN_SHIFT : 64 - __builtin_clzll(size - 1);
    CUdeviceptr start;
    heap_lock(heap);
    if (shift < PAGE_SHIFT) {
        start = take_slot(heap, context->owner, shift, size);
    } else {
        struct block *block = take_pages(heap, context->owner, shift, size);
        start = block ? block->start : 0;
    }
    heap_unlock(heap);
    return start ? ANSWER(address, start) : CUDA_ERROR_OUT_OF_MEMORY;
}

static void release_pages(struct zone *zone, struct block *block) {
    if (block->memory)
        memory_release(block->memory);
    if (zone->heap)
        lane_add(zone->heap, block->context->card, -round_up(block->size, PAGE_BYTES));
    block->size = 0;
    block->next = heaps[zone->heap].free[zone->shift];
    heaps[zone->heap].free[zone->shift] = block;
}

static void release_slot(struct zone *zone, struct block *block, struct slot *slot) {
    struct page *page = block->page;
    slot->size = 0;
    slot->next_free = page->first_free;
    page->first_free = slot - page->slots + 1;
    if (page->live-- == PAGE_BYTES >> zone->shift)
        open_page(&block->context->open_pages[zone->heap][zone->shift - MIN_SHIFT], block);
    if (!page->live) {
        close_page(block);
        release_pages(zone, block);
    }
}

/* The blocks of a page share its memory, so exporting one exports them all, as on a real card. */
bool block_describe(CUdeviceptr address, struct region *region) {
    struct zone *zone = zone_at(address);
    if (!zone)
        return false;
    heap_lock(zone->heap);
    struct block *block = block_at(zone, address);
    struct piece piece = piece_at(zone, block, address);
    bool found = address - piece.start < piece.size;
    if (found) {
        if (!block->memory)
            memory_create(&block->memory, block->context->card, 0);
        size_t offset = piece.start - block->start;
        uint64_t slot_id = piece.slot ? offset >> MIN_SHIFT << 16 | piece.slot->uses : 0;
        *region = (struct region){piece.start,
                                  piece.size,
                                  REGION_BLOCK,
                                  block->context->card,
                                  block->context,
                                  .place = {block->memory, offset},
                                  .id = block->id << 28 | slot_id};
    }
    heap_unlock(zone->heap);
    return found;
}

void blocks_end(CUcontext context) {
    for (size_t at = 0; at < MIN(zones_taken, ZONES); at++) {
        struct zone *zone = zones[at];
        if (!zone || zone->start != BLOCKS_START + (at << ZONE_SHIFT))
            continue;
        heap_lock(zone->heap);
        for (struct block *block = zone->blocks; block < zone->blocks + zone->count; block++) {
            if (!block->size || block->context != context)
                continue;
            if (!block->page)
                release_pages(zone, block);
            for (unsigned slot = 0; block->page && slot < block->page->ever_used; slot++)
                if (block->page->slots[slot].size)
                    release_slot(zone, block, &block->page->slots[slot]);
        }
        heap_unlock(zone->heap);
    }
}

static bool is_fast(void) {
    return SWITCH(FAST) && !driver.unsettled;
}

static int own_heap(struct thread *self) {
    static atomic_uint threads;
    if (!self->lane) {
        self->lane = threads++ % LANES + 1;
        driver.machine->state->processes[index_of(driver.process)].has_lanes = true;
    }
    return self->lane;
}

API_UNLOCKED(cuMemAlloc_v2)(CUdeviceptr *address, size_t size) {
    struct thread *self = &thread;
    TRY(context_check(self->context));
    if (is_fast())
        return allocate(own_heap(self), self->context, address, size);
    driver_lock();
    CUresult result =
        context_check(self->context) ?: capture_check_unsafe() ?: allocate(0, self->context, address, size);
    driver_unlock();
    return result;
}

API(cuMemAllocPitch_v2)(CUdeviceptr *address, size_t *pitch, size_t width, size_t height, unsigned element) {
    CURRENT_CONTEXT(context);
    REQUIRE(pitch && (element == 4 || element == 8 || element == 16));
    size_t size;
    if (width > MAX_BYTES || __builtin_mul_overflow(round_up(width, 512), height, &size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    return capture_check_unsafe() ?: allocate(0, context, address, size) ?: ANSWER(pitch, round_up(width, 512));
}

/* Frees the block that starts there. Without the driver's lock, only one whose bytes were never used. */
static bool free_block(CUdeviceptr address, bool locked) {
    struct zone *zone = zone_at(address);
    if (!zone || !(locked || zone->heap))
        return false;
    heap_lock(zone->heap);
    struct block *block = block_at(zone, address);
    struct piece piece = piece_at(zone, block, address);
    bool frees = piece.size && piece.start == address && (locked || !block->memory);
    if (frees)
        piece.slot ? release_slot(zone, block, piece.slot) : release_pages(zone, block);
    heap_unlock(zone->heap);
    return frees;
}

static CUresult free_now(CUdeviceptr address) {
    TRY(capture_check_unsafe());
    struct region *region = region_at(address);
    REQUIRE(region && region->start == address);
    if (region->kind == REGION_POOLED) { /* no synchronisation here */
        pool_free(region, NULL);
    } else if (region->kind == REGION_GRAPH) {
        graph_region_free(region);
    } else {
        REQUIRE(region->kind == REGION_BLOCK || region->kind == REGION_MANAGED);
        streams_finish_with_peers(region->context);
        pools_settle();
        if ((region = region_overlapping(address, 1))) /* the wait let other threads in */
            region->kind == REGION_BLOCK ? narrow_region_free(region) : host_region_free(region);
        else
            REQUIRE(free_block(address, true));
    }
    return CUDA_SUCCESS;
}

/* With unified addressing the pointer names its context, so none need be current. */
API_UNLOCKED(cuMemFree_v2)(CUdeviceptr address) {
    if (!address || (!driver.unsettled && free_block(address, false)))
        return CUDA_SUCCESS;
    driver_lock();
    CUresult result = free_now(address);
    driver_unlock();
    return result;
}

API(cuMemFreeAsync)(CUdeviceptr address, CUstream stream) {
    TRY(stream_use(&stream));
    if (!address)
        return CUDA_SUCCESS;
    if (stream->capture)
        return capture_add(stream,
                           &(CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_MEM_FREE, .free = {address}});
    struct region *region = region_at(address);
    REQUIRE(region && region->start == address);
    if (region->kind == REGION_POOLED) {
        pool_free(region, stream);
    } else if (region->kind == REGION_GRAPH) {
        graph_region_free(region);
    } else {
        REQUIRE(region->kind == REGION_BLOCK);
        TRY(stream_finish(stream));
        REQUIRE(free_block(address, true));
    }
    return CUDA_SUCCESS;
}
