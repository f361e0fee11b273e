/* Sets of ranges that do not overlap, on libc's balanced tree. A handle is a range of length 1.
 * A record embeds its range as its first member. The caller does the locking. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

struct range {
    uint64_t start;
    uint64_t length; /* not 0 */
};

struct ranges {
    void *root;
};

/* False if the range overlaps another, or the host is out of memory. */
bool ranges_add(struct ranges *set, struct range *range);

/* Does nothing if this very record is not in the set. */
void ranges_remove(struct ranges *set, struct range *range);

/* The record that holds `point`, or NULL. */
void *ranges_at(const struct ranges *set, uint64_t point);

/* The lowest record that overlaps [start, end), or NULL. */
void *ranges_first(const struct ranges *set, uint64_t start, uint64_t end);
