#include "object.h"

#include "bare.h"

ElfW(Dyn) * object_entry(const struct link_map *object, ElfW(Sxword) tag) {
    for (ElfW(Dyn) *entry = object->l_ld; entry && entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag)
            return entry;
    return NULL;
}

size_t object_value(const struct link_map *object, ElfW(Sxword) tag) {
    const ElfW(Dyn) *entry = object_entry(object, tag);
    return entry ? entry->d_un.d_val : 0;
}

void *object_table(const struct link_map *object, ElfW(Sxword) tag) {
    /* The linker has added the base, unless the section is read-only. */
    ElfW(Addr) address = object_value(object, tag);
    return (void *)(address && address < object->l_addr ? address + object->l_addr : address);
}

bool object_exports(const struct link_map *object, const char *name) {
    const uint32_t *table = object_table(object, DT_GNU_HASH);
    const ElfW(Sym) *symbols = object_table(object, DT_SYMTAB);
    const char *names = object_table(object, DT_STRTAB);
    if (!table || !table[0])
        return false;
    uint32_t bucket_count = table[0], first_hashed = table[1], bloom_words = table[2], hash = 5381;
    const uint32_t *buckets = (const void *)((const ElfW(Addr) *)&table[4] + bloom_words);
    const uint32_t *chain = buckets + bucket_count;
    for (const char *at = name; *at; at++)
        hash = hash * 33 + (unsigned char)*at;
    for (uint32_t i = buckets[hash % bucket_count]; i && i >= first_hashed; i++) {
        if (symbols[i].st_shndx != SHN_UNDEF && same(names + symbols[i].st_name, name))
            return true;
        if (chain[i - first_hashed] & 1)
            break;
    }
    return false;
}

struct object_record *object_record(struct link_map *object) {
    struct object_record *record = (void *)object;
    const ElfW(Dyn) *strings = object_entry(object, DT_STRTAB);
    return record->itself == record && strings && record->entries[DT_STRTAB] == strings ? record : NULL;
}
