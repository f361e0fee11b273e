/* Places extents of whole pages in one context's slabs: best fit, in constant time.
 *
 * Only partly used slabs have holes. An empty slab is set apart, and counts as free to the job; a small
 * block must not fall into a large one and make it count in full again. */
#pragma once
#include "memory/policy.h"
#include "memory/slab.h"

struct holes {
    uint64_t sizes[MAX_SLAB_PAGES / 64]; /* a bit for each length that has any */
    struct page *by_length[MAX_SLAB_PAGES];
};

struct heap {
    _Alignas(64) spin_t lock;
    struct slab *in_use, *empty;
    uint64_t held_pages, hole_pages; /* in `in_use` */
    uint64_t pooled_sum, direct_sum;
    struct history history;
    struct holes in_small_slabs, in_large_slabs;
};

/* NULL if no slab has room. */
struct page *heap_take(struct heap *heap, unsigned pages);

/* Adds a new slab, and takes the first extent from it. */
struct page *heap_take_from(struct heap *heap, struct slab *slab, unsigned pages);

/* True if that left the slab empty. */
bool heap_give(struct heap *heap, struct page *extent);

/* Removes the empty slabs, and returns them as a list. With `patiently`, only those that the last such
 * call saw empty too; then `more` says whether any remain. */
struct slab *heap_remove_empty(struct heap *heap, bool patiently, bool *more);

/* Empties every slab. `drop` is called for each extent in use. */
void heap_clear(struct heap *heap, void (*drop)(struct page *extent));

/* The extent that a page belongs to. NULL in a hole, or in no heap. */
struct page *heap_extent_of(struct page *page);

/* Fills in what the heap knows, for `now->block`. */
void heap_describe(struct heap *heap, struct situation *now);
void heap_count_direct(struct heap *heap, unsigned pages);
