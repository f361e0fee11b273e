#include "symbols.h"

#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct object {
    uintptr_t inside;
    uintptr_t base;
    const char *path;
    const ElfW(Phdr) * segments;
    size_t segment_count;
};

static const ElfW(Phdr) * segment_at(const struct object *object, uintptr_t address) {
    for (size_t i = 0; i < object->segment_count; i++) {
        const ElfW(Phdr) *segment = &object->segments[i];
        if (segment->p_type == PT_LOAD && address - object->base - segment->p_vaddr < segment->p_memsz)
            return segment;
    }
    return NULL;
}

static int holds_address(struct dl_phdr_info *info, size_t size, void *data) {
    (void)size;
    struct object *object = data;
    object->base = info->dlpi_addr;
    object->path = info->dlpi_name;
    object->segments = info->dlpi_phdr;
    object->segment_count = info->dlpi_phnum;
    return segment_at(object, object->inside) != NULL;
}

static const ElfW(Dyn) * dynamic_entry(const struct object *object, ElfW(Sxword) tag) {
    for (size_t i = 0; i < object->segment_count; i++) {
        if (object->segments[i].p_type != PT_DYNAMIC)
            continue;
        const ElfW(Dyn) *entry = (const void *)(object->base + object->segments[i].p_vaddr);
        for (; entry->d_tag != DT_NULL; entry++)
            if (entry->d_tag == tag)
                return entry;
    }
    return NULL;
}

static void *dynamic_table(const struct object *object, ElfW(Sxword) tag) {
    const ElfW(Dyn) *entry = dynamic_entry(object, tag);
    if (!entry)
        return NULL;
    /* The linker has added the base, unless the section is read-only. */
    uintptr_t address = entry->d_un.d_ptr;
    return (void *)(address < object->base ? address + object->base : address);
}

bool symbol_file(const void *inside, struct loaded_file *file) {
    struct object object = {.inside = (uintptr_t)inside};
    if (!dl_iterate_phdr(holds_address, &object))
        return false;
    const ElfW(Dyn) *soname = dynamic_entry(&object, DT_SONAME);
    const char *names = dynamic_table(&object, DT_STRTAB);
    *file = (struct loaded_file){
        object.path, soname ? names + soname->d_un.d_val : NULL, UINTPTR_MAX, 0, UINTPTR_MAX, 0};
    for (size_t i = 0; i < object.segment_count; i++) {
        if (object.segments[i].p_type != PT_LOAD)
            continue;
        uintptr_t start = object.base + object.segments[i].p_vaddr, end = start + object.segments[i].p_memsz;
        file->start = start < file->start ? start : file->start;
        file->end = end > file->end ? end : file->end;
        if (object.segments[i].p_flags & PF_X) {
            file->code_start = start < file->code_start ? start : file->code_start;
            file->code_end = end > file->code_end ? end : file->code_end;
        }
    }
    return true;
}

/* Only the hash tables know how long the symbol table is. */
static size_t symbol_count(const struct object *object) {
    const uint32_t *hash = dynamic_table(object, DT_HASH);
    if (hash)
        return hash[1];
    hash = dynamic_table(object, DT_GNU_HASH);
    if (!hash)
        return 0;
    uint32_t bucket_count = hash[0], first_hashed = hash[1], bloom_words = hash[2], last = 0;
    const uint32_t *buckets = (const void *)((const ElfW(Addr) *)&hash[4] + bloom_words);
    const uint32_t *chain = buckets + bucket_count;
    for (uint32_t i = 0; i < bucket_count; i++)
        last = buckets[i] > last ? buckets[i] : last;
    if (last < first_hashed)
        return 0;
    while (!(chain[last - first_hashed] & 1))
        last++;
    return last + 1;
}

/* The linker makes the whole pages of this range read-only once it has filled them in. */
static bool is_sealed(const struct object *object, uintptr_t address) {
    uintptr_t mask = -(uintptr_t)sysconf(_SC_PAGESIZE);
    for (const ElfW(Phdr) *part = object->segments; part < object->segments + object->segment_count; part++)
        if (part->p_type == PT_GNU_RELRO && address >= ((object->base + part->p_vaddr) & mask) &&
            address < ((object->base + part->p_vaddr + part->p_memsz) & mask))
            return true;
    return false;
}

static int overwrite(const struct object *object, void *place, const void *value, size_t value_bytes) {
    const ElfW(Phdr) *segment = segment_at(object, (uintptr_t)place);
    if (!segment)
        return EFAULT;
    int protection =
        PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) | (segment->p_flags & PF_X ? PROT_EXEC : 0);
    if (is_sealed(object, (uintptr_t)place))
        protection &= ~PROT_WRITE;
    char *page = (char *)((uintptr_t)place & -(uintptr_t)sysconf(_SC_PAGESIZE));
    size_t bytes = (size_t)((char *)place + value_bytes - page);
    /* Or one thread would make the page read-only again under another. */
    static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&writing);
    /* Execution stays allowed throughout: a policy that forbids this would forbid giving it back too. */
    int error = mprotect(page, bytes, protection | PROT_WRITE) == 0 ? 0 : errno;
    if (!error) {
        memcpy(place, value, value_bytes);
        mprotect(page, bytes, protection);
    }
    pthread_mutex_unlock(&writing);
    return error;
}

int symbol_redirect(const void *inside, const char *name, const void *target) {
    struct object object = {.inside = (uintptr_t)inside};
    if (!dl_iterate_phdr(holds_address, &object))
        return EFAULT;
    ElfW(Sym) *symbols = dynamic_table(&object, DT_SYMTAB);
    const char *names = dynamic_table(&object, DT_STRTAB);
    int error = ENOENT;
    /* A name has one entry for each symbol version. */
    for (size_t i = 0, count = symbol_count(&object); i < count; i++) {
        ElfW(Sym) symbol = symbols[i];
        if (symbol.st_shndx == SHN_UNDEF || strcmp(names + symbol.st_name, name) != 0)
            continue;
        symbol.st_info = ELF64_ST_INFO(ELF64_ST_BIND(symbol.st_info), STT_FUNC);
        symbol.st_value = target ? (uintptr_t)target - object.base : 0;
        symbol.st_shndx = target ? symbol.st_shndx : SHN_UNDEF;
        if ((error = overwrite(&object, &symbols[i], &symbol, sizeof symbol)))
            break;
    }
    return error;
}

int symbols_replace(const void *inside, symbol_replacer *replace) {
    struct object object = {.inside = (uintptr_t)inside};
    if (!dl_iterate_phdr(holds_address, &object))
        return EFAULT;
    ElfW(Sym) *symbols = dynamic_table(&object, DT_SYMTAB);
    const char *names = dynamic_table(&object, DT_STRTAB);
    size_t count = symbol_count(&object), bytes = count * sizeof *symbols;
    ElfW(Sym) *changed = count ? malloc(bytes) : NULL;
    if (!changed)
        return ENOMEM;
    memcpy(changed, symbols, bytes);
    for (ElfW(Sym) *symbol = changed; symbol < changed + count; symbol++) {
        int type = ELF64_ST_TYPE(symbol->st_info);
        if (symbol->st_shndx == SHN_UNDEF || (type != STT_FUNC && type != STT_NOTYPE))
            continue;
        void *target = replace(names + symbol->st_name, (void *)(object.base + symbol->st_value));
        if (target)
            symbol->st_value = (uintptr_t)target - object.base;
    }
    int error = overwrite(&object, symbols, changed, bytes);
    free(changed);
    return error;
}

struct relinking {
    uintptr_t spared;
    symbol_replacer *replace;
    int error;
};

static void relink_table(const struct object *object, ElfW(Sxword) table, ElfW(Sxword) size,
                         struct relinking *relinking) {
    const ElfW(Rela) *entries = dynamic_table(object, table);
    const ElfW(Dyn) *bytes = dynamic_entry(object, size);
    const ElfW(Sym) *symbols = dynamic_table(object, DT_SYMTAB);
    const char *names = dynamic_table(object, DT_STRTAB);
    for (size_t i = 0; entries && bytes && i < bytes->d_un.d_val / sizeof *entries; i++) {
        const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(entries[i].r_info)];
        void *place = (void *)(object->base + entries[i].r_offset), *bound;
        if (symbol == symbols || symbol->st_shndx != SHN_UNDEF)
            continue;
        memcpy(&bound, place, sizeof bound);
        void *target = relinking->replace(names + symbol->st_name, bound);
        if (target && !relinking->error)
            relinking->error = overwrite(object, place, &target, sizeof target);
    }
}

static int relink_object(struct dl_phdr_info *info, size_t size, void *data) {
    struct relinking *relinking = data;
    struct object object = {.inside = relinking->spared};
    if (!holds_address(info, size, &object)) {
        relink_table(&object, DT_RELA, DT_RELASZ, relinking);
        relink_table(&object, DT_JMPREL, DT_PLTRELSZ, relinking);
    }
    return 0;
}

int symbols_relink(const void *spared, symbol_replacer *replace) {
    struct relinking relinking = {(uintptr_t)spared, replace, 0};
    dl_iterate_phdr(relink_object, &relinking);
    return relinking.error;
}
