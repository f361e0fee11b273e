/* A record for every 2 MiB page of the address space, found in two loads and with no lock. Records start
 * zeroed and are never freed, so even a wild free may look at one. */
#pragma once
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum { PAGE_SHIFT = 21, LEAF_SHIFT = 14, ROOT_SHIFT = 16 }; /* 51 bits of address */
enum { LEAF_RECORDS = 1 << LEAF_SHIFT };

struct leaf {
    struct leaf *next;
    size_t number;
    _Alignas(64) char records[];
};

struct table {
    struct leaf *_Atomic leaves;
    struct leaf *_Atomic root[1 << ROOT_SHIFT];
};

/* NULL if no record near the address was ever made. */
static inline void *table_find(struct table *table, uint64_t address, size_t record_bytes) {
    uint64_t page = address >> PAGE_SHIFT, number = page >> LEAF_SHIFT;
    struct leaf *leaf = number >> ROOT_SHIFT ? NULL : table->root[number];
    return leaf ? leaf->records + (page & (LEAF_RECORDS - 1)) * record_bytes : NULL;
}

void table_add_leaf(struct table *table, uint64_t address, size_t record_bytes);

/* NULL if the host is out of memory. */
static inline void *table_make(struct table *table, uint64_t address, size_t record_bytes) {
    if (!table_find(table, address, record_bytes))
        table_add_leaf(table, address, record_bytes);
    return table_find(table, address, record_bytes);
}

/* In a forked child. */
void table_forget(struct table *table, size_t record_bytes);
