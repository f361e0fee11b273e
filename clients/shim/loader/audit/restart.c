#include "restart.h"

#include <elf.h>

#include "bare.h"
#include "storage.h"
#include "valgrind.h"

#define VARIABLE "GLIBC_TUNABLES="
#define TUNABLE "glibc.rtld.optional_static_tls="
#define DEFAULT_OPTIONAL_BYTES 512
#define LATER_LIBRARIES_BYTES 16384 /* a guess, for advice that should work the first time */
#define MAX_INTERPRETER_WORDS 10    /* Linux follows five #! lines, each of one or two words */
#define CANNOT_START 127            /* as the linker ends */

static char **arguments, **environment;
static size_t variable_count;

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

static void execute(const char *path, char *const *words, char *const *variables) {
    bare_syscall(SYS_execve, (long)path, (long)words, (long)variables, 0);
}

/* The linker itself was the command, and has taken its own words out of `arguments`. */
static void execute_linker(char *const *variables) {
    static char path[PATH_MAX];
    size_t bytes = 0, count = 0;
    long file = bare_open("/proc/self/cmdline");
    for (long got; (got = bare_pread(file, path, sizeof path, bytes)) > 0; bytes += (size_t)got)
        for (long i = 0; i < got; i++)
            count += !path[i];
    char line[bytes + 1], *words[count + 1];
    bool is_whole = count && bare_pread(file, line, bytes, 0) == (long)bytes;
    bare_close(file);
    if (!is_whole)
        return;
    for (size_t i = 0; i < count; i++)
        words[i] = i ? words[i - 1] + length_of(words[i - 1]) + 1 : line;
    words[count] = NULL;
    execute(bare_own_program(path), words, variables);
}

static bool begins_with(const char *path, const char *magic) {
    char start[SELFMAG + 1] = "";
    long file = bare_open(path);
    bare_pread(file, start, SELFMAG, 0);
    bare_close(file);
    return after(start, magic);
}

/* The kernel puts a script's interpreter in front of it, and will again. 0 if `started` is no script. */
static size_t script_place(const char *started) {
    bool is_script = begins_with(started, "#!");
    for (size_t i = 1; is_script && i <= MAX_INTERPRETER_WORDS && arguments[i]; i++)
        if (same(arguments[i], started))
            return i;
    return 0;
}

/* By the path that it was started by, which gives a process its name in ps. */
static void execute_program(char *const *variables) {
    static char path[PATH_MAX];
    const char *started = (const char *)auxiliary_value(AT_EXECFN);
    size_t first = script_place(started);
    if (first || begins_with(started, ELFMAG))
        execute(started, &arguments[first], variables);
    execute(bare_own_program(path), arguments, variables);
    execute("/proc/self/exe", arguments, variables); /* a file that has no path any more */
}

/* Valgrind would not follow, and would report no error in a program that it never saw. */
static void refuse_under_valgrind(const char *setting) {
    bare_say("gpuquota: under valgrind this program cannot start, as its libraries need more thread-local\n"
             "          storage than glibc leaves them beside gpuquota. Put this before the command:\n"
             "          ");
    bare_say(setting);
    bare_say("\n");
    bare_syscall(SYS_exit_group, CANNOT_START, 0, 0, 0);
}

void restart_if_short(size_t needed_bytes) {
    if (needed_bytes <= STORAGE_ALLOWANCE_BYTES)
        return;
    size_t index = find_variable();
    if (needed_bytes <= optional_bytes(environment[index]) + STORAGE_ALLOWANCE_BYTES)
        return;
    bool is_watched = valgrind_is_running();
    size_t spare_bytes = is_watched ? LATER_LIBRARIES_BYTES : DEFAULT_OPTIONAL_BYTES;
    char *changed[variable_count + 2];
    for (size_t i = 0; i < variable_count + 2; i++)
        changed[i] = i < variable_count ? environment[i] : NULL;
    /* The new program sees that it has enough, so a glibc that ignores the tunable causes no loop. */
    changed[index] = with_optional_bytes(environment[index], needed_bytes + spare_bytes);
    if (!changed[index])
        return;
    if (is_watched)
        refuse_under_valgrind(changed[index]);
    else if (auxiliary_value(AT_BASE))
        execute_program(changed);
    else
        execute_linker(changed);
}

void restart_with_option(const char *option) {
    static char path[PATH_MAX];
    size_t count = 0;
    while (arguments[count])
        count++;
    char *words[count + 2];
    for (size_t i = 0; i <= count; i++)
        words[i + (i > 0)] = arguments[i];
    words[1] = (char *)option;
    if (auxiliary_value(AT_BASE) && !valgrind_is_running())
        execute(bare_own_program(path), words, environment);
}

const char *restart_started_path(void) {
    const char *started = (const char *)auxiliary_value(AT_EXECFN);
    return started && auxiliary_value(AT_BASE) ? started : "";
}

void restart_through(const char *script) {
    const char *started = restart_started_path();
    size_t first = script_place(started), count = 0;
    long file = bare_open(script);
    if (file < 0)
        return;
    bare_close(file);
    while (arguments[first + count])
        count++;
    char *words[count + 3];
    words[0] = "sh";
    words[1] = (char *)script;
    for (size_t i = 0; i <= count; i++)
        words[i + 2] = arguments[first + i];
    words[2] = (char *)started;
    /* The shell would look on PATH for a bare name. */
    if (count && base_name(started) != started && !valgrind_is_running())
        execute("/bin/sh", words, environment);
}
