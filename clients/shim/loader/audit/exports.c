#include "exports.h"

#include "bare.h"

static const void *dynamic_table(const struct link_map *object, ElfW(Sxword) tag) {
    for (const ElfW(Dyn) *entry = object->l_ld; entry && entry->d_tag != DT_NULL; entry++) {
        /* The linker has added the base, unless the section is read-only. */
        ElfW(Addr) address = entry->d_un.d_ptr;
        if (entry->d_tag == tag)
            return (const void *)(address < object->l_addr ? address + object->l_addr : address);
    }
    return NULL;
}

bool object_exports(const struct link_map *object, const char *name) {
    const uint32_t *table = dynamic_table(object, DT_GNU_HASH);
    const ElfW(Sym) *symbols = dynamic_table(object, DT_SYMTAB);
    const char *names = dynamic_table(object, DT_STRTAB);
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
