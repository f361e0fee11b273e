#include "lazy.h"

#include "bare.h"
#include "object.h"

#define MAX_BATCH 4096

/* The first words of an object's table of calls, as the processor's ABI has them. */
enum { OBJECT_WORD = 1, RESOLVER_WORD = 2, FIRST_WORDS = 3 };

/* What the linker is shown in place of an object's own entry. It reads it only while it relocates. */
static struct stand_in {
    ElfW(Dyn) entry;
    ElfW(Addr) words[FIRST_WORDS];
} stand_ins[MAX_BATCH];
static size_t stand_in_count, batch_start;

static ElfW(Addr) usual_resolver;

/* Never called. It gives this module a table of calls, which the linker fills in with no profiler. */
extern void gpuquota_never_defined(void) __attribute__((weak));

void lazy_begin(void) {
    static volatile bool never;
    if (never)
        gpuquota_never_defined();
    extern ElfW(Dyn) _DYNAMIC[] __attribute__((visibility("hidden")));
    /* A glibc of that age has always added the base to the entry. */
    const ElfW(Addr) *words = object_table(&(struct link_map){.l_ld = _DYNAMIC}, DT_PLTGOT);
    usual_resolver = words ? words[RESOLVER_WORD] : 0; /* 0 under LD_BIND_NOW, which leaves nothing to do */
}

static struct stand_in *show_instead(struct object_record *record, ElfW(Sxword) tag) {
    struct stand_in *stand_in = &stand_ins[stand_in_count++ % MAX_BATCH];
    stand_in->entry.d_tag = tag;
    record->entries[tag] = &stand_in->entry;
    return stand_in;
}

/* The linker puts its profiler in the stand-in, and the real table gets the usual resolver. */
static void bind_at_first_call(struct object_record *record) {
    ElfW(Addr) *words = object_table(&record->map, DT_PLTGOT);
    if (!words || words[OBJECT_WORD]) /* prelinked */
        return;
    words[OBJECT_WORD] = (ElfW(Addr))record;
    words[RESOLVER_WORD] = usual_resolver;
    struct stand_in *stand_in = show_instead(record, DT_PLTGOT);
    stand_in->entry.d_un.d_ptr = (ElfW(Addr))stand_in->words;
    stand_in->words[OBJECT_WORD] = 0;
}

/* Its table will be read-only. The relocations of its calls follow the others, and are counted with them. */
static bool bind_now(struct object_record *record) {
    static ElfW(Dyn) no_calls = {.d_tag = DT_PLTRELSZ};
    const struct link_map *map = &record->map;
    const char *others = object_table(map, DT_RELA), *calls = object_table(map, DT_JMPREL);
    size_t other_bytes = object_value(map, DT_RELASZ), call_bytes = object_value(map, DT_PLTRELSZ);
    if (others && others + other_bytes == calls)
        show_instead(record, DT_RELASZ)->entry.d_un.d_val = other_bytes + call_bytes;
    else if (others + other_bytes != calls + call_bytes) /* some linkers count them so already */
        return false;
    record->entries[DT_PLTRELSZ] = &no_calls;
    return true;
}

/* The linker relocates itself last, and then calls the program's calloc for the profiler, before libc is
 * initialised. jemalloc crashes on that. An object with no calls needs no such block. */
static void spare_calloc(struct object_record *linker) {
    if (linker && bind_now(linker))
        linker->entries[DT_JMPREL] = linker->entries[DT_PLTREL] = linker->entries[DT_PLTRELSZ] = NULL;
}

void lazy_bind_as_usual(struct link_map *object) {
    static struct object_record *linker;
    struct object_record *record = usual_resolver ? object_record(object) : NULL;
    if (!record || !record->entries[DT_JMPREL] || stand_in_count - batch_start >= MAX_BATCH - 1)
        return;
    if (object_exports(object, "_rtld_global")) {
        linker = record;
        return;
    }
    /* An older glibc refuses an object with no calls. */
    if (object_exports(object, "gnu_get_libc_version") && object_exports(object, "GLIBC_2.22")) {
        spare_calloc(linker);
        linker = NULL;
    }
    if (record->entries[DT_BIND_NOW])
        bind_now(record);
    else
        bind_at_first_call(record);
}

void lazy_end_batch(void) {
    batch_start = stand_in_count;
}
