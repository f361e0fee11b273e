#include "library_file.h"

#include <elf.h>

#include "bare.h"

#define MAX_SEGMENTS 32
#define MAX_DYNAMIC_ENTRIES 128

#ifdef __x86_64__
#define THIS_MACHINE EM_X86_64
#else
#define THIS_MACHINE EM_AARCH64
#endif

/* The linker calls the module under its lock, and may do so on a small stack. */
static Elf64_Phdr segments[MAX_SEGMENTS];
static Elf64_Dyn entries[MAX_DYNAMIC_ENTRIES];

static size_t read_table(long file, void *table, size_t entry_bytes, size_t count, size_t offset) {
    long bytes = bare_pread(file, table, entry_bytes * count, offset);
    return bytes < 0 ? 0 : (size_t)bytes / entry_bytes;
}

/* The address that the name has once loaded, or 0. */
static Elf64_Addr soname_address(long file, const Elf64_Phdr *dynamic) {
    Elf64_Addr names = 0, name = 0;
    size_t count = read_table(file, entries, sizeof *entries, MAX_DYNAMIC_ENTRIES, dynamic->p_offset);
    for (size_t i = 0; i < count && entries[i].d_tag != DT_NULL; i++) {
        if (entries[i].d_tag == DT_STRTAB)
            names = entries[i].d_un.d_ptr;
        if (entries[i].d_tag == DT_SONAME)
            name = entries[i].d_un.d_val;
    }
    return name ? names + name : 0;
}

static bool inspect(long file, struct library_file *library) {
    Elf64_Ehdr header;
    if (!read_table(file, &header, sizeof header, 1, 0) || !after((const char *)header.e_ident, ELFMAG) ||
        header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_machine != THIS_MACHINE || header.e_type != ET_DYN)
        return false;
    size_t count = header.e_phnum < MAX_SEGMENTS ? header.e_phnum : MAX_SEGMENTS;
    count = read_table(file, segments, sizeof *segments, count, header.e_phoff);
    Elf64_Addr address = 0;
    library->bytes = library->tls_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        if (segments[i].p_type == PT_DYNAMIC)
            address = soname_address(file, &segments[i]);
        if (segments[i].p_type == PT_LOAD)
            library->bytes += segments[i].p_memsz;
        if (segments[i].p_type == PT_TLS)
            library->tls_bytes = segments[i].p_memsz + segments[i].p_align;
    }
    size_t length = 0;
    for (size_t i = 0; address && i < count; i++) {
        Elf64_Addr within = address - segments[i].p_vaddr;
        if (segments[i].p_type == PT_LOAD && within < segments[i].p_filesz)
            length = read_table(file, library->soname, 1, sizeof library->soname - 1,
                                segments[i].p_offset + within);
    }
    library->soname[length] = '\0';
    return true;
}

bool read_library_file(const char *path, struct library_file *library) {
    long file = bare_open(path);
    if (file < 0)
        return false;
    bool is_library = inspect(file, library);
    bare_close(file);
    return is_library;
}
