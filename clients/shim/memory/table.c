#include "memory/table.h"

#include <sys/mman.h>

static size_t leaf_bytes(size_t record_bytes) {
    return sizeof(struct leaf) + LEAF_RECORDS * record_bytes;
}

void table_add_leaf(struct table *table, uint64_t address, size_t record_bytes) {
    uint64_t number = address >> (PAGE_SHIFT + LEAF_SHIFT);
    if (number >> ROOT_SHIFT)
        return;
    struct leaf *none = NULL, *leaf = mmap(NULL, leaf_bytes(record_bytes), PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (leaf == MAP_FAILED)
        return;
    leaf->number = number;
    if (atomic_compare_exchange_strong(&table->root[number], &none, leaf)) {
        leaf->next = table->leaves;
        while (!atomic_compare_exchange_weak(&table->leaves, &leaf->next, leaf)) {
        }
    } else {
        munmap(leaf, leaf_bytes(record_bytes));
    }
}

void table_forget(struct table *table, size_t record_bytes) {
    for (struct leaf *leaf = atomic_exchange(&table->leaves, NULL), *next; leaf; leaf = next) {
        next = leaf->next;
        table->root[leaf->number] = NULL;
        munmap(leaf, leaf_bytes(record_bytes));
    }
}
