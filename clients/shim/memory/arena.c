#include "memory/arena.h"

#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 512, EXACT_CLASSES = 8, CLASSES_PER_DOUBLING = 4 };

/* A small block's slot holds its size in the low bits, and its serial above. A vacant slot has size 0, and
 * the next vacant slot above. */
enum { SIZE_BITS = 21, SERIAL_BITS = 64 - SIZE_BITS, NO_SLOT = UINT16_MAX };
#define SIZE_MASK ((UINT64_C(1) << SIZE_BITS) - 1)

/* 1 to 8 times the alignment, then 10, 12, 14, 16, 20, 24… */
static unsigned class_of(uint64_t bytes) {
    unsigned below = (unsigned)((bytes - 1) / ALIGNMENT);
    if (below < EXACT_CLASSES)
        return below;
    unsigned shift = 29 - (unsigned)__builtin_clz(below);
    return shift * CLASSES_PER_DOUBLING + (below >> shift);
}

static uint32_t bytes_of_class(unsigned size_class) {
    if (size_class < EXACT_CLASSES)
        return (size_class + 1) * ALIGNMENT;
    unsigned shift = size_class / CLASSES_PER_DOUBLING - 1;
    return ((size_class % CLASSES_PER_DOUBLING + CLASSES_PER_DOUBLING + 1) << shift) * ALIGNMENT;
}

static void drop_slots(struct page *extent) {
    if (extent->slots)
        free(atomic_exchange(&extent->slots, NULL));
}

void arena_clear_extent(struct page *extent) {
    atomic_store_explicit(&extent->arena, NULL, memory_order_relaxed);
    drop_slots(extent);
    extent->bytes = 0;
}

static bool give_back(struct arena *arena, struct page *extent) {
    arena_clear_extent(extent);
    return heap_give(arena->heap, extent);
}

void arena_drop_spare(struct arena *arena) {
    if (arena->spare)
        give_back(arena, arena->spare);
    arena->spare = NULL;
}

static struct page *take_extent(struct arena *arena, unsigned pages, struct page *fresh) {
    struct page *extent = arena->spare;
    if (!fresh && extent && extent->pages == pages) {
        arena->spare = NULL;
        return extent;
    }
    arena_drop_spare(arena);
    if ((extent = fresh ? fresh : heap_take(arena->heap, pages)))
        atomic_store_explicit(&extent->arena, arena, memory_order_release);
    return extent;
}

static CUdeviceptr allocate_large(struct arena *arena, uint64_t bytes, struct page *fresh) {
    struct page *extent = take_extent(arena, (unsigned)((bytes + PAGE_BYTES - 1) / PAGE_BYTES), fresh);
    if (!extent)
        return 0;
    drop_slots(extent);
    extent->bytes = bytes;
    extent->serial = ++arena->serial;
    return extent->address;
}

static struct page *add_small_page(struct arena *arena, unsigned size_class, struct page *fresh) {
    struct page *page = take_extent(arena, 1, fresh);
    if (!page)
        return NULL;
    if (!page->slots || page->size_class != size_class) {
        page->size_class = (uint8_t)size_class;
        page->slot_bytes = bytes_of_class(size_class);
        page->capacity = (uint16_t)(PAGE_BYTES / page->slot_bytes);
        drop_slots(page);
        if (!(page->slots = malloc(page->capacity * sizeof(uint64_t)))) {
            give_back(arena, page);
            return NULL;
        }
    }
    page->live = page->untouched = 0;
    page->first_vacant = NO_SLOT;
    page_link(&arena->with_room[size_class], page);
    return page;
}

CUdeviceptr arena_allocate(struct arena *arena, uint64_t bytes, struct page *fresh) {
    if (bytes > SMALL_BYTES)
        return allocate_large(arena, bytes, fresh);
    unsigned size_class = class_of(bytes);
    struct page *page = arena->with_room[size_class];
    if ((!page || fresh) && !(page = add_small_page(arena, size_class, fresh)))
        return 0;
    unsigned slot = page->first_vacant;
    if (slot == NO_SLOT)
        slot = page->untouched++;
    else
        page->first_vacant = (uint16_t)(page->slots[slot] >> SIZE_BITS);
    page->slots[slot] = ++arena->serial << SIZE_BITS | bytes;
    if (++page->live == page->capacity)
        page_unlink(&arena->with_room[size_class], page);
    return page->address + slot * page->slot_bytes;
}

struct arena *arena_lock_owner(struct page *extent) {
    struct arena *arena = extent->arena;
    if (!arena)
        return NULL;
    spin_lock(&arena->lock);
    if (extent->arena == arena)
        return arena;
    spin_unlock(&arena->lock);
    return NULL;
}

static unsigned slot_at(const struct page *page, CUdeviceptr address) {
    return (uint32_t)(address - page->address) / page->slot_bytes;
}

bool arena_retire(struct page *extent, CUdeviceptr address) {
    if (!extent->slots) {
        if (address != extent->address || !extent->bytes)
            return false;
        extent->bytes = 0;
        return true;
    }
    unsigned slot = slot_at(extent, address);
    if (address != extent->address + slot * extent->slot_bytes || slot >= extent->untouched ||
        !(extent->slots[slot] & SIZE_MASK))
        return false;
    extent->slots[slot] = 0;
    return true;
}

bool arena_recycle(struct arena *arena, struct page *extent, CUdeviceptr address) {
    if (extent->slots) {
        unsigned slot = slot_at(extent, address);
        extent->slots[slot] = (uint64_t)extent->first_vacant << SIZE_BITS;
        extent->first_vacant = (uint16_t)slot;
        if (extent->live-- == extent->capacity)
            page_link(&arena->with_room[extent->size_class], extent);
        if (extent->live)
            return false;
        page_unlink(&arena->with_room[extent->size_class], extent);
    }
    arena_drop_spare(arena);
    /* A spare must not keep a slab from being empty, or the job would not see it as free. */
    if (atomic_load_explicit(&extent->slab->used_pages, memory_order_relaxed) > extent->pages)
        arena->spare = extent;
    else
        give_back(arena, extent);
    return true;
}

bool arena_find(struct page *extent, CUdeviceptr address, struct block *block) {
    struct arena *arena = extent->arena;
    uint64_t serial = extent->serial;
    *block = (struct block){extent->address, extent->bytes, 0, arena->context, extent->slab};
    if (extent->slots) {
        unsigned slot = slot_at(extent, address);
        if (address - extent->address >= PAGE_BYTES || slot >= extent->untouched)
            return false;
        block->address += slot * extent->slot_bytes;
        block->bytes = extent->slots[slot] & SIZE_MASK;
        serial = extent->slots[slot] >> SIZE_BITS;
    }
    /* The driver counts its own ids up from 1. */
    block->id = UINT64_C(1) << 62 | arena->number << SERIAL_BITS | serial;
    return address - block->address < block->bytes;
}

void arena_clear(struct arena *arena) {
    arena->spare = NULL;
    memset(arena->with_room, 0, sizeof arena->with_room);
}
