#include "restart.h"

#include <elf.h>

#include "bare.h"

#define VARIABLE "GLIBC_TUNABLES="
#define TUNABLE "glibc.rtld.optional_static_tls="
#define DEFAULT_OPTIONAL_BYTES 512
/* What start-up may take beyond the tunable. The rest stays for dlopen, as it does with no module. */
#define ALLOWANCE_BYTES 512

static char **arguments, **environment;
static size_t variable_count, needed_bytes;

void restart_prepare(char **program_arguments, char **program_environment) {
    arguments = program_arguments;
    environment = program_environment;
    while (environment[variable_count])
        variable_count++;
}

static uintptr_t auxiliary_value(uintptr_t type) {
    const Elf64_auxv_t *entry = (const void *)&environment[variable_count + 1];
    while (entry->a_type != AT_NULL && entry->a_type != type)
        entry++;
    return entry->a_type == type ? entry->a_un.a_val : 0;
}

/* The index of the tunables' variable, or the count if there is none. */
static size_t find_variable(void) {
    size_t index = variable_count;
    for (size_t i = 0; i < variable_count; i++)
        if (after(environment[i], VARIABLE))
            index = i;
    return index;
}

static size_t optional_bytes(const char *variable) {
    size_t bytes = DEFAULT_OPTIONAL_BYTES;
    for (; variable && *variable; variable++) {
        const char *digit = after(variable, TUNABLE);
        if (digit)
            for (bytes = 0; *digit >= '0' && *digit <= '9'; digit++)
                bytes = bytes * 10 + (size_t)(*digit - '0');
    }
    return bytes;
}

/* Of two settings the later holds, so the user's text is kept as it is. */
static char *with_optional_bytes(const char *variable, size_t bytes) {
    static char text[PATH_MAX], number[24];
    char *digit = &number[sizeof number - 1];
    do
        *--digit = (char)('0' + bytes % 10);
    while (bytes /= 10);
    const char *tunable = variable ? ":" TUNABLE : TUNABLE;
    return join(text, variable ? variable : VARIABLE, PATH_MAX, tunable) ? join(text, text, PATH_MAX, digit)
                                                                         : NULL;
}

/* The path that it was started by keeps its name in ps. A script's would add the interpreter twice. */
static const char *program_path(void) {
    static char path[PATH_MAX];
    const char *started = (const char *)auxiliary_value(AT_EXECFN);
    char magic[SELFMAG + 1] = "";
    long file = bare_open(started);
    if (file >= 0) {
        bare_pread(file, magic, SELFMAG, 0);
        bare_close(file);
    }
    return same(magic, ELFMAG) ? started : bare_own_program(path);
}

void restart_if_short(size_t tls_bytes) {
    size_t index = find_variable();
    needed_bytes += tls_bytes;
    /* With no base, the linker itself was the command, and has used up some of the arguments. */
    if (needed_bytes <= optional_bytes(environment[index]) + ALLOWANCE_BYTES || !auxiliary_value(AT_BASE))
        return;
    char *changed[variable_count + 2];
    for (size_t i = 0; i < variable_count + 2; i++)
        changed[i] = i < variable_count ? environment[i] : NULL;
    /* The new program sees that it has enough, so a glibc that ignores the tunable causes no loop. */
    changed[index] = with_optional_bytes(environment[index], needed_bytes + DEFAULT_OPTIONAL_BYTES);
    if (changed[index])
        bare_syscall(SYS_execve, (long)program_path(), (long)arguments, (long)changed, 0);
}
