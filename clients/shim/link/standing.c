#include "link/standing.h"

static uint64_t smaller(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static uint64_t less(uint64_t from, uint64_t bytes) {
    return from - smaller(from, bytes);
}

/* A take-back sets `granted` to 0 for a moment, in which the row's memory must not look free. */
static uint64_t spent_bytes(struct wire_row *row) {
    uint64_t granted = row->granted;
    return granted ? smaller(row->used, granted) : row->used;
}

uint64_t standing_held_bytes(struct wire_row *row) {
    return less(spent_bytes(row), row->idle) + row->fixed;
}

struct standing standing_of(struct wire_page *page, struct wire_row *row) {
    uint64_t number = row->share;
    if (number == 0 || number > WIRE_MAX_GPUS)
        return (struct standing){0};
    struct wire_share *share = &page->shares[number - 1];
    struct standing standing = {
        .limit_bytes = share->limit, .request_bytes = share->request, .fixed_bytes = share->fixed};
    if (!standing.request_bytes)
        standing.request_bytes = standing.limit_bytes;
    uint64_t free_bytes = less(smaller(share->reach, standing.limit_bytes), standing.fixed_bytes);
    for (uint64_t index = 0, count = smaller(page->row_count, WIRE_MAX_ROWS); index < count; index++) {
        struct wire_row *other = &page->rows[index];
        if (other->share == number) {
            uint64_t idle_bytes = other->idle;
            free_bytes = less(free_bytes, less(spent_bytes(other), idle_bytes));
            standing.pooled_bytes += less(other->pooled, idle_bytes);
        }
    }
    standing.free_bytes = free_bytes - free_bytes % BLOCK_UNIT_BYTES;
    return standing;
}
