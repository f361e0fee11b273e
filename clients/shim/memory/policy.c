#include "memory/policy.h"

#include <stdbool.h>

#include "memory/backing.h"

#define PAGES(mib) (((uint64_t)(mib) << 20) / PAGE_BYTES)
#define UNIT (WIRE_SLAB_UNIT_BYTES / PAGE_BYTES)

static uint64_t smaller(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static uint64_t larger(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

/* As many as have come so far, unless the program has moved on to other sizes. */
uint64_t history_expects(const struct history *history, uint64_t pages) {
    for (unsigned at = 0; at < RECENT_BLOCKS && pages < SIZES_COUNTED; at++)
        if (history->recent[at] == pages)
            return history->counts[pages];
    return 0;
}

/* Supposes that more blocks of this size follow. What they would leave over is lost for certain; the room
 * kept for them only if they do not come, which matters less the more the job holds. */
static double waste(uint64_t slab, const struct situation *now) {
    uint64_t left_over = slab % now->block, kept = slab - now->block - left_over;
    return (double)left_over / (double)slab + (double)kept / (double)(4 * larger(now->held, PAGES(2048)));
}

static uint64_t least_wasteful(const struct situation *now) {
    uint64_t largest = smaller(larger(now->held / 6, PAGES(448)), SIZES_COUNTED);
    largest = smaller(largest, larger(round_up((1 + now->expected) * now->block, UNIT), SMALL_SLAB_PAGES));
    largest = smaller(largest, smaller(now->job_limit / 16, now->job_free));
    uint64_t best = round_up(now->block, UNIT);
    bool may_repeat = now->expected || now->block <= PAGES(20); /* alone, it would leave over a third */
    for (uint64_t slab = best + UNIT; may_repeat && slab <= largest; slab += UNIT)
        if (waste(slab, now) <= waste(best, now))
            best = slab;
    return best;
}

uint64_t policy_slab_pages(const struct situation *now) {
    uint64_t slab = least_wasteful(now);
    if (slab > now->job_free)
        return 0;
    if (slab == now->block) /* it costs what a direct block would */
        return slab;
    if (now->job_pooled + slab > now->job_limit / 2)
        return 0;
    /* A job that strands over 4.5% stops adding to that, for as long as over 90% of its bytes are pooled. */
    bool strands_much =
        now->held > PAGES(2048) && (now->stranded + slab - now->block) * 1000 > now->in_use * 45;
    uint64_t direct_sum = now->direct_sum + now->block;
    return strands_much && direct_sum * 1000 <= (now->pooled_sum + direct_sum) * 99 ? 0 : slab;
}
