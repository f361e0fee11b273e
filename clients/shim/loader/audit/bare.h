/* The little of libc that the audit module needs. With no libc of its own it maps no second copy into
 * every process, and takes none of the program's static thread-local storage. */
#pragma once

#include <fcntl.h>
#include <linux/limits.h> /* a freestanding limits.h may lack PATH_MAX */
#include <stdbool.h>
#include <stddef.h>
#include <sys/syscall.h>

/* Returns a negated errno value on failure. */
static inline long bare_syscall(long number, long a, long b, long c, long d) {
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10) : "rcx", "r11", "memory");
    return number;
#elif defined(__aarch64__)
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3) : "memory");
    return x0;
#else
#error "CUDA runs on x86-64 and AArch64 only"
#endif
}

static inline long bare_open(const char *path) {
    return bare_syscall(SYS_openat, AT_FDCWD, (long)path, O_RDONLY | O_CLOEXEC | O_NONBLOCK, 0);
}

static inline long bare_pread(long file, void *buffer, size_t bytes, size_t offset) {
    return bare_syscall(SYS_pread64, file, (long)buffer, (long)bytes, (long)offset);
}

static inline void bare_close(long file) {
    bare_syscall(SYS_close, file, 0, 0, 0);
}

/* The running program's file, or an empty path. */
static inline char *bare_own_program(char path[PATH_MAX]) {
    long length = bare_syscall(SYS_readlinkat, AT_FDCWD, (long)"/proc/self/exe", (long)path, PATH_MAX - 1);
    path[length < 0 ? 0 : length] = '\0';
    return path;
}

static inline size_t length_of(const char *text) {
    size_t length = 0;
    while (text[length])
        length++;
    return length;
}

static inline void bare_say(const char *text) {
    bare_syscall(SYS_write, 2, (long)text, (long)length_of(text), 0);
}

/* Writes `head_length` bytes of `head`, then `tail`. Returns `path`, or NULL if they do not fit. */
static inline char *join(char path[PATH_MAX], const char *head, size_t head_length, const char *tail) {
    size_t at = 0;
    for (; at < PATH_MAX && at < head_length && head[at]; at++)
        path[at] = head[at];
    for (; at < PATH_MAX && *tail; at++)
        path[at] = *tail++;
    path[at < PATH_MAX ? at : 0] = '\0';
    return at < PATH_MAX ? path : NULL;
}

/* What follows `prefix` in `text`, or NULL if it does not start so. */
static inline const char *after(const char *text, const char *prefix) {
    for (; *prefix; text++, prefix++)
        if (*text != *prefix)
            return NULL;
    return text;
}

static inline bool same(const char *a, const char *b) {
    const char *rest = after(a, b);
    return rest && !*rest;
}

static inline const char *base_name(const char *path) {
    const char *base = path;
    for (; *path; path++)
        if (*path == '/')
            base = path + 1;
    return base;
}

static inline bool ends_with(const char *text, const char *suffix) {
    for (; *text; text++)
        if (same(text, suffix))
            return true;
    return false;
}
