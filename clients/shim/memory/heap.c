#include "memory/heap.h"

#include "core/account.h"

#define BIT(index) (UINT64_C(1) << (index) % 64)

/* All but the public functions need the lock. */

static void link_slab(struct slab **list, struct slab *slab) {
    slab->previous = NULL;
    if ((slab->next = *list))
        slab->next->previous = slab;
    *list = slab;
}

static void unlink_slab(struct slab **list, struct slab *slab) {
    *(slab->previous ? &slab->previous->next : list) = slab->next;
    if (slab->next)
        slab->next->previous = slab->previous;
}

static unsigned index_of(const struct page *page, const struct slab *slab) {
    return (unsigned)((page->address - slab->base) / PAGE_BYTES);
}

static struct page *page_of(const struct slab *slab, unsigned index) {
    return table_find(&slab_pages, slab->base + index * PAGE_BYTES, sizeof(struct page));
}

/* The extent that holds this page. The slab's first page always starts one. */
static struct page *extent_at(const struct slab *slab, unsigned index) {
    unsigned word = index / 64;
    uint64_t starts = slab->starts[word] & (BIT(index) | (BIT(index) - 1));
    while (!starts)
        starts = slab->starts[--word];
    return page_of(slab, word * 64 + 63 - (unsigned)__builtin_clzll(starts));
}

static struct page *mark_extent(struct slab *slab, unsigned index, unsigned pages, bool is_hole) {
    struct page *extent = page_of(slab, index);
    slab->starts[index / 64] |= BIT(index);
    extent->pages = (uint16_t)pages;
    extent->is_hole = is_hole;
    return extent;
}

static struct holes *holes_of(struct heap *heap, const struct slab *slab) {
    return slab->pages <= SMALL_SLAB_PAGES ? &heap->in_small_slabs : &heap->in_large_slabs;
}

static void add_hole(struct heap *heap, struct slab *slab, unsigned index, unsigned pages) {
    struct holes *holes = holes_of(heap, slab);
    page_link(&holes->by_length[pages], mark_extent(slab, index, pages, true));
    holes->sizes[pages / 64] |= BIT(pages);
}

static void remove_hole(struct heap *heap, struct page *hole) {
    struct holes *holes = holes_of(heap, hole->slab);
    page_unlink(&holes->by_length[hole->pages], hole);
    if (!holes->by_length[hole->pages])
        holes->sizes[hole->pages / 64] &= ~BIT(hole->pages);
}

static struct page *smallest_among(struct holes *holes, unsigned pages, unsigned most_pages) {
    for (unsigned word = pages / 64; word <= most_pages / 64; word++) {
        uint64_t sizes = holes->sizes[word] & (word == pages / 64 ? ~(BIT(pages) - 1) : UINT64_MAX);
        if (sizes)
            return holes->by_length[word * 64 + (unsigned)__builtin_ctzll(sizes)];
    }
    return NULL;
}

static struct page *smallest_hole(struct heap *heap, unsigned pages) {
    if (!heap->hole_pages)
        return NULL;
    struct page *in_small = smallest_among(&heap->in_small_slabs, pages, SMALL_SLAB_PAGES);
    if (pages == 1)
        return in_small;
    struct page *in_large =
        smallest_among(&heap->in_large_slabs, pages, in_small ? in_small->pages : MAX_SLAB_PAGES - 1);
    return in_large && (!in_small || in_large->pages < in_small->pages) ? in_large : in_small;
}

static void move_used(struct slab *slab, int pages) {
    atomic_store_explicit(&slab->used_pages, slab->used_pages + (unsigned)pages, memory_order_relaxed);
}

/* Brings the counts, and the figures that the broker reads, up to date. */
static void note(struct heap *heap, struct slab *slab, int64_t hole_pages, int64_t emptied_pages) {
    heap->hole_pages += (uint64_t)hole_pages;
    heap->held_pages -= (uint64_t)emptied_pages;
    account_note_unused(slab->gpu, (uint64_t)hole_pages * PAGE_BYTES, (uint64_t)emptied_pages * PAGE_BYTES);
}

static struct page *cut(struct heap *heap, struct slab *slab, unsigned index, unsigned room, unsigned pages) {
    if (room > pages)
        add_hole(heap, slab, index + pages, room - pages);
    move_used(slab, (int)pages);
    heap->pooled_sum += pages;
    history_note(&heap->history, pages);
    return mark_extent(slab, index, pages, false);
}

static struct page *begin_slab(struct heap *heap, struct slab *slab, unsigned pages) {
    link_slab(&heap->in_use, slab);
    slab->seen_empty = false;
    note(heap, slab, slab->pages - pages, -(int64_t)slab->pages);
    return cut(heap, slab, 0, slab->pages, pages);
}

static void set_heap(struct slab *slab, struct heap *heap) {
    for (unsigned index = 0; index < slab->pages; index++)
        atomic_store_explicit(&page_of(slab, index)->heap, heap, memory_order_release);
}

static bool suits(const struct slab *empty, unsigned pages) {
    return pages <= empty->pages &&
           (pages >= empty->first_block_pages || empty->pages - pages < WIRE_SLAB_UNIT_BYTES / PAGE_BYTES);
}

struct page *heap_take(struct heap *heap, unsigned pages) {
    spin_lock(&heap->lock);
    struct page *extent = smallest_hole(heap, pages);
    if (extent) {
        remove_hole(heap, extent);
        note(heap, extent->slab, -(int64_t)pages, 0);
        cut(heap, extent->slab, index_of(extent, extent->slab), extent->pages, pages);
    } else {
        struct slab *best = NULL;
        for (struct slab *slab = heap->empty; slab; slab = slab->next)
            if (suits(slab, pages) && (!best || slab->pages < best->pages))
                best = slab;
        if (best && account_has_credit(best->gpu, 0)) { /* else the limit has been lowered: it must go back */
            unlink_slab(&heap->empty, best);
            extent = begin_slab(heap, best, pages);
        }
    }
    spin_unlock(&heap->lock);
    return extent;
}

struct page *heap_take_from(struct heap *heap, struct slab *slab, unsigned pages) {
    spin_lock(&heap->lock);
    set_heap(slab, heap);
    slab->first_block_pages = pages;
    struct page *extent = begin_slab(heap, slab, pages);
    spin_unlock(&heap->lock);
    return extent;
}

static bool give(struct heap *heap, struct page *extent) {
    struct slab *slab = extent->slab;
    unsigned given = extent->pages, start = index_of(extent, slab), end = start + given;
    struct page *before = start ? extent_at(slab, start - 1) : NULL;
    struct page *after = end < slab->pages ? page_of(slab, end) : NULL;
    extent->is_hole = true;
    if (after && after->is_hole) {
        remove_hole(heap, after);
        slab->starts[end / 64] &= ~BIT(end);
        end += after->pages;
    }
    if (before && before->is_hole) {
        remove_hole(heap, before);
        slab->starts[start / 64] &= ~BIT(start);
        start -= before->pages;
    }
    move_used(slab, -(int)given);
    if (slab->used_pages) {
        add_hole(heap, slab, start, end - start);
        note(heap, slab, given, 0);
        return false;
    }
    unlink_slab(&heap->in_use, slab);
    link_slab(&heap->empty, slab);
    note(heap, slab, -(int64_t)(slab->pages - given), slab->pages);
    return true;
}

bool heap_give(struct heap *heap, struct page *extent) {
    spin_lock(&heap->lock);
    bool emptied = give(heap, extent);
    spin_unlock(&heap->lock);
    return emptied;
}

struct slab *heap_remove_empty(struct heap *heap, bool patiently, bool *more) {
    struct slab *removed = NULL;
    spin_lock(&heap->lock);
    for (struct slab *slab = heap->empty, *next; slab; slab = next) {
        next = slab->next;
        if (slab->seen_empty || !patiently) {
            unlink_slab(&heap->empty, slab);
            link_slab(&removed, slab);
            set_heap(slab, NULL);
        }
        slab->seen_empty = true;
    }
    *more = heap->empty != NULL;
    spin_unlock(&heap->lock);
    return removed;
}

void heap_clear(struct heap *heap, void (*drop)(struct page *extent)) {
    spin_lock(&heap->lock);
    while (heap->in_use) {
        /* Holes have merged, so the first extent in use is the slab's first or its second. */
        struct page *extent = page_of(heap->in_use, 0);
        if (extent->is_hole)
            extent = page_of(heap->in_use, extent->pages);
        drop(extent);
        give(heap, extent);
    }
    heap->pooled_sum = heap->direct_sum = 0;
    heap->history = (struct history){0};
    spin_unlock(&heap->lock);
}

struct page *heap_extent_of(struct page *page) {
    struct heap *heap = page->heap;
    if (!heap)
        return NULL;
    spin_lock(&heap->lock);
    /* Only while it is in the heap is the slab sure to exist. */
    struct page *extent = page->heap == heap ? extent_at(page->slab, index_of(page, page->slab)) : NULL;
    if (extent && extent->is_hole)
        extent = NULL;
    spin_unlock(&heap->lock);
    return extent;
}

void heap_describe(struct heap *heap, struct situation *now) {
    spin_lock(&heap->lock);
    now->expected = history_expects(&heap->history, now->block);
    now->held = heap->held_pages;
    now->stranded = heap->hole_pages;
    now->pooled_sum = heap->pooled_sum;
    now->direct_sum = heap->direct_sum;
    spin_unlock(&heap->lock);
}

void heap_count_direct(struct heap *heap, unsigned pages) {
    spin_lock(&heap->lock);
    heap->direct_sum += pages;
    history_note(&heap->history, pages);
    spin_unlock(&heap->lock);
}
