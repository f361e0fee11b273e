/* How large a new slab is, and when a block goes direct instead. docs/backings.md gives the reasons. */
#pragma once
#include <stdint.h>

/* Blocks of one page or less tend to outlive their neighbours, so they stay out of larger slabs than this. */
enum { SMALL_SLAB_PAGES = 80 };

enum { RECENT_BLOCKS = 16, SIZES_COUNTED = 384 };

/* The sizes that a context has asked for, in pages. */
struct history {
    uint16_t recent[RECENT_BLOCKS];
    unsigned blocks;
    uint16_t counts[SIZES_COUNTED]; /* a larger block has its slab to itself anyway */
};

static inline void history_note(struct history *history, unsigned pages) {
    history->recent[history->blocks++ % RECENT_BLOCKS] = (uint16_t)pages;
    if (pages < SIZES_COUNTED && history->counts[pages] < UINT16_MAX)
        history->counts[pages]++;
}

/* How many more blocks of this size to keep room for, at most. */
uint64_t history_expects(const struct history *history, uint64_t pages);

/* All but `expected` in 2 MiB pages. */
struct situation {
    uint64_t block;      /* that found no room */
    uint64_t expected;   /* further blocks of its size */
    uint64_t held;       /* in this context's slabs */
    uint64_t stranded;   /* of those, unused */
    uint64_t in_use;     /* by all the process's blocks on the GPU */
    uint64_t pooled_sum; /* of all the blocks that this context has placed in slabs */
    uint64_t direct_sum; /* and of all that it might have, but did not */
    uint64_t job_pooled;
    uint64_t job_free;
    uint64_t job_limit;
};

/* The new slab's pages, or 0 for direct. */
uint64_t policy_slab_pages(const struct situation *now);
