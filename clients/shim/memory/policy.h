/* How large a new slab is, and when a block goes direct instead. docs/backings.md gives the reasons. */
#pragma once
#include <stdint.h>

/* Blocks of one page or less tend to outlive their neighbours, so they stay out of larger slabs than this. */
enum { SMALL_SLAB_PAGES = 80 };

/* All in 2 MiB pages. */
struct situation {
    uint64_t block;      /* that found no room */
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
