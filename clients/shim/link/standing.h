/* What the credit page says of a job on one GPU. quota/wire.py gives the sums. */
#pragma once
#include <stdint.h>

#include "wire.h"

#define BLOCK_UNIT_BYTES (UINT64_C(2) << 20)

struct standing {
    uint64_t limit_bytes;
    uint64_t request_bytes;
    uint64_t fixed_bytes;
    uint64_t free_bytes;
    uint64_t pooled_bytes; /* in the slabs of all the job's processes, empty ones aside */
};

/* For the GPU that `row` belongs to. */
struct standing standing_of(struct wire_page *page, struct wire_row *row);

/* What the row's process keeps from being free. */
uint64_t standing_held_bytes(struct wire_row *row);
