/* Blocks in a heap's extents. A large block is an extent; small ones share a page with others of their
 * size class. A context starts with one arena, and threads move to others only when they collide. */
#pragma once
#include "memory/heap.h"

enum { SIZE_CLASSES = 40 };

struct arena {
    _Alignas(64) spin_t lock;
    struct heap *heap;
    struct context *context;
    uint64_t number; /* among all arenas */
    uint64_t serial;
    /* The extent that was freed last, kept so that a loop of one size never takes the heap's lock. */
    struct page *spare;
    struct page *with_room[SIZE_CLASSES];
};

struct block {
    CUdeviceptr address;
    uint64_t bytes;
    uint64_t id; /* never the same twice in a process */
    struct context *context;
    struct slab *slab; /* NULL if it is spilled */
};

/* With many blocks a slot is rarely in the cache. A free can fetch it while it waits for the context. */
static inline void arena_prefetch(struct page *page, CUdeviceptr address) {
    uintptr_t slots = (uintptr_t)page->slots;
    if (slots)
        __builtin_prefetch((void *)(slots + (uint32_t)(address % PAGE_BYTES) / page->slot_bytes * 8), 1);
}

/* The rest need the arena's lock, but arena_lock_owner, which takes it. */

/* Returns 0 if the heap has no room. `fresh` is NULL, or an extent of the right length to use. */
CUdeviceptr arena_allocate(struct arena *arena, uint64_t bytes, struct page *fresh);

/* Locks the arena that an extent belongs to. NULL if the page starts no extent in use. */
struct arena *arena_lock_owner(struct page *extent);

/* A free has two steps. After the first the block is unknown, but its place is not given out yet. */
bool arena_retire(struct page *extent, CUdeviceptr address);

/* True if there is now a spare extent or an empty slab, for later tidying. */
bool arena_recycle(struct arena *arena, struct page *extent, CUdeviceptr address);

void arena_drop_spare(struct arena *arena);

/* The live block in `extent` that holds the address. */
bool arena_find(struct page *extent, CUdeviceptr address, struct block *block);

/* For a context that has ended: forgets the arena's lists, and one extent's blocks. */
void arena_clear(struct arena *arena);
void arena_clear_extent(struct page *extent);
