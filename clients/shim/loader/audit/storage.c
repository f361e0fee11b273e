#include "storage.h"

#include "bare.h"
#include "object.h"

#define MAX_LIBRARIES 64
#define MAX_NAMES 128

#ifdef __x86_64__
#define FIXED_OFFSET R_X86_64_TPOFF64
#define DESCRIPTOR R_X86_64_TLSDESC
#else
#define FIXED_OFFSET R_AARCH64_TLS_TPREL
#define DESCRIPTOR R_AARCH64_TLSDESC
#endif

/* Those that have storage, and have not been seen to need a fixed place. */
static struct {
    const struct link_map *map;
    size_t bytes;
} undecided[MAX_LIBRARIES];
static size_t library_count, total_bytes, fixed_bytes;

/* The variables that objects reach by a fixed offset, and do not define. */
static const char *names[MAX_NAMES];
static size_t name_count;
static const struct link_map *last_read;

static void decide(size_t index) {
    fixed_bytes += undecided[index].bytes;
    undecided[index].bytes = 0;
}

/* A descriptor counts too: the linker gives it a fixed place if there is room, which others may need. */
static void read_relocations(const struct link_map *object, const ElfW(Rela) * table, size_t first,
                             size_t bytes) {
    const ElfW(Sym) *symbols = object_table(object, DT_SYMTAB);
    const char *strings = object_table(object, DT_STRTAB);
    for (size_t i = first; table && i < bytes / sizeof *table; i++) {
        if (ELF64_R_TYPE(table[i].r_info) != FIXED_OFFSET && ELF64_R_TYPE(table[i].r_info) != DESCRIPTOR)
            continue;
        const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(table[i].r_info)];
        if (symbol != symbols && symbol->st_shndx == SHN_UNDEF) {
            if (name_count < MAX_NAMES)
                names[name_count++] = strings + symbol->st_name;
            continue;
        }
        for (size_t j = 0; j < library_count; j++)
            if (undecided[j].map == object)
                decide(j);
    }
}

static void read_new_objects(const struct link_map *newest) {
    const struct link_map *object = last_read ? last_read->l_next : newest;
    while (!last_read && object->l_prev)
        object = object->l_prev;
    for (; object; object = object->l_next) {
        read_relocations(object, object_table(object, DT_RELA), object_value(object, DT_RELACOUNT),
                         object_value(object, DT_RELASZ));
        read_relocations(object, object_table(object, DT_JMPREL), 0, object_value(object, DT_PLTRELSZ));
        last_read = object;
    }
}

static bool may_define_a_name(const struct link_map *library) {
    bool may = name_count == MAX_NAMES || !object_entry(library, DT_GNU_HASH);
    for (size_t i = 0; i < name_count && !may; i++)
        may = object_exports(library, names[i]);
    return may;
}

size_t storage_needed(const struct link_map *library, size_t tls_bytes) {
    total_bytes += tls_bytes;
    if (library_count == MAX_LIBRARIES) {
        fixed_bytes += tls_bytes;
    } else if (tls_bytes) {
        undecided[library_count].map = library;
        undecided[library_count++].bytes = tls_bytes;
    }
    if (total_bytes <= STORAGE_ALLOWANCE_BYTES) /* as in most programs, which then pay nothing */
        return total_bytes;
    read_new_objects(library);
    for (size_t i = 0; i < library_count; i++)
        if (undecided[i].bytes && may_define_a_name(undecided[i].map))
            decide(i);
    return fixed_bytes;
}
