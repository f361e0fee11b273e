#include "hooks/ranges.h"

#include <search.h>
#include <stddef.h>

/* Ranges that overlap compare as equal. */
static int compare(const void *left, const void *right) {
    const struct range *a = left, *b = right;
    if (a->start < b->start)
        return b->start - a->start < a->length ? 0 : -1;
    return a->start - b->start < b->length ? 0 : 1;
}

static struct range *any_within(const struct ranges *set, uint64_t start, uint64_t length) {
    struct range **node = tfind(&(struct range){start, length}, &set->root, compare);
    return node ? *node : NULL;
}

bool ranges_add(struct ranges *set, struct range *range) {
    struct range **node = tsearch(range, &set->root, compare);
    return node && *node == range;
}

void ranges_remove(struct ranges *set, struct range *range) {
    if (ranges_at(set, range->start) == range)
        tdelete(range, &set->root, compare);
}

void *ranges_at(const struct ranges *set, uint64_t point) {
    return any_within(set, point, 1);
}

void *ranges_first(const struct ranges *set, uint64_t start, uint64_t end) {
    struct range *first = NULL;
    for (struct range *lower; start < end && (lower = any_within(set, start, end - start));
         end = lower->start)
        first = lower;
    return first;
}
