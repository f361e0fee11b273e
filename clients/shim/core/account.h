/* What this process uses on a GPU, against the credit that the broker has granted it. Nothing here sends a
 * message: charge.h asks for more credit. */
#pragma once
#include <stddef.h>

#include "core/gpu.h"
#include "link/standing.h"

/* From credit alone: never sends a message. */
bool account_spend(struct gpu *gpu, uint64_t bytes);

void account_refund(struct gpu *gpu, uint64_t bytes);

/* For an empty slab. This process sees the same free size before, during and after it. */
void account_refund_idle(struct gpu *gpu, uint64_t bytes);

/* Moves a figure of the row that only describes: account_note(gpu, unseen, -bytes). */
#define account_note(gpu, figure, delta) account_add(gpu, offsetof(struct wire_row, figure), delta)
void account_add(struct gpu *gpu, size_t offset, uint64_t delta);

/* Moves `stranded` and `idle` together. */
void account_note_unused(struct gpu *gpu, uint64_t stranded_delta, uint64_t idle_delta);

/* Whether the credit would cover these bytes just now. */
bool account_has_credit(struct gpu *gpu, uint64_t bytes);

/* The job's standing on the GPU, from the page. */
struct standing account_standing(struct gpu *gpu);

/* Stops spending, and returns the bytes in use, for a new broker to be told. */
uint64_t account_freeze(struct gpu *gpu);

/* Writes the process's figures to that row of `page` from now on. With a NULL page it stays where it was. */
void account_move(struct gpu *gpu, struct wire_page *page, uint32_t row);
