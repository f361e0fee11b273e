/* A slab: the one allocation in one of the broker's pools, imported into this process. */
#pragma once
#include "memory/backing.h"
#include "memory/table.h"

enum { MAX_SLAB_PAGES = WIRE_MAX_SLAB_BYTES / PAGE_BYTES };

struct slab {
    struct gpu *gpu;
    uint64_t id; /* the broker's name for it */
    CUmemoryPool pool;
    CUdeviceptr base;
    unsigned pages;
    bool attached; /* it is another process's, and is charged there */
    struct slab *next_imported;

    /* The rest belongs to heap.c. */
    struct slab *next, *previous;
    _Atomic unsigned used_pages;
    unsigned first_block_pages;
    bool seen_empty;
    uint64_t starts[MAX_SLAB_PAGES / 64]; /* a bit for the first page of each extent */
};

/* One page of a slab. All but `slab`, `heap` and `address` is valid only in the first page of an extent: a
 * stretch of pages that is a hole, a large block, or one page cut into small blocks. */
struct page {
    _Alignas(64) struct slab *_Atomic slab;
    struct heap *_Atomic heap;
    struct arena *_Atomic arena; /* whose lock guards the extent while it is in use */
    CUdeviceptr address;
    struct page *next, *previous; /* among the holes of its size, or the pages with room for its class */
    uint16_t pages;
    bool is_hole;

    /* The rest belongs to arena.c. */
    uint8_t size_class;
    uint16_t capacity, live, untouched, first_vacant;
    uint64_t *_Atomic slots; /* NULL in a large block */
    _Atomic uint32_t slot_bytes;
    uint64_t bytes, serial;
};

extern struct table slab_pages;

/* NULL unless the address is in a slab. */
static inline struct page *page_at(CUdeviceptr address) {
    struct page *page = table_find(&slab_pages, address, sizeof *page);
    return page && page->slab ? page : NULL;
}

static inline void page_link(struct page **list, struct page *page) {
    page->previous = NULL;
    if ((page->next = *list))
        page->next->previous = page;
    *list = page;
}

static inline void page_unlink(struct page **list, struct page *page) {
    *(page->previous ? &page->previous->next : list) = page->next;
    if (page->next)
        page->next->previous = page->previous;
}

/* Whether the process can take another slab on this GPU, which all the GPUs that it sees must reach. */
bool slab_can_serve(struct gpu *gpu);

/* Charges for a slab, asks for it and imports it, as `idle`. NULL on any trouble, with everything undone. */
struct slab *slab_acquire(struct gpu *gpu, unsigned pages, bool *out_of_credit);

/* Whether this process has acquired the slab with this id. */
bool slab_is_own(uint64_t id);

/* Imports another process's slab. */
struct slab *slab_attach(struct gpu *gpu, uint64_t id);

/* Lets go of a list of slabs, tells the broker, and refunds them. They must be empty. */
void slabs_release(struct slab *list);
