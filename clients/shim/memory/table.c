#include "memory/table.h"

#include <sys/mman.h>

static size_t leaf_bytes(size_t record_bytes) {
    return sizeof(struct leaf) + LEAF_RECORDS * record_bytes;
}

void *table_make(struct table *table, uint64_t address, size_t record_bytes) {
    void *record = table_find(table, address, record_bytes);
    uint64_t number = address >> (PAGE_SHIFT + LEAF_SHIFT);
    if (record || number >> ROOT_SHIFT)
        return record;
    struct leaf *none = NULL, *leaf = mmap(NULL, leaf_bytes(record_bytes), PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (leaf == MAP_FAILED)
        return NULL;
    leaf->number = number;
    if (atomic_compare_exchange_strong(&table->root[number], &none, leaf)) {
        leaf->next = table->leaves;
        while (!atomic_compare_exchange_weak(&table->leaves, &leaf->next, leaf)) {
        }
    } else {
        munmap(leaf, leaf_bytes(record_bytes));
    }
    return table_find(table, address, record_bytes);
}

void table_forget(struct table *table, size_t record_bytes) {
    for (struct leaf *leaf = atomic_exchange(&table->leaves, NULL), *next; leaf; leaf = next) {
        next = leaf->next;
        table->root[leaf->number] = NULL;
        munmap(leaf, leaf_bytes(record_bytes));
    }
}
