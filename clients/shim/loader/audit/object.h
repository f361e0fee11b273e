/* What can be read of an object that the linker has mapped. */
#pragma once

#include <link.h>
#include <stdbool.h>

/* The entry of its dynamic section, or NULL. */
ElfW(Dyn) * object_entry(const struct link_map *object, ElfW(Sxword) tag);

/* The number in such an entry, or 0. */
size_t object_value(const struct link_map *object, ElfW(Sxword) tag);

/* What such an entry points to, or NULL. */
void *object_table(const struct link_map *object, ElfW(Sxword) tag);

/* Whether it defines `name` itself. False for one that has no GNU hash table. */
bool object_exports(const struct link_map *object, const char *name);

struct object_name {
    const char *text;
    struct object_name *next;
    int is_static;
};

/* How glibc's own record of an object begins. Only `map` is public. */
struct object_record {
    struct link_map map;
    struct object_record *itself;
    Lmid_t namespace;
    struct object_name *names; /* by which dlopen finds it, besides its path */
    ElfW(Dyn) * entries[DT_NUM]; /* where the linker looks for each tag */
};

/* NULL unless the record is seen to be laid out so. */
struct object_record *object_record(struct link_map *object);
