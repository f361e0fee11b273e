/* Preloaded, so that a program finds /dev/nvidia0: JAX looks for it before it tries the driver.
 * Only stat is redirected, to the machine's own dev folder. The files cannot be listed or opened. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Under names of our own, since the header declares the real ones differently in each glibc. */
#define EXPORTED_AS(symbol) __asm__(#symbol) __attribute__((visibility("default")))
int redirected(const char *path, struct stat *status) EXPORTED_AS(stat);
int redirected64(const char *path, struct stat *status) EXPORTED_AS(stat64);
/* What a program calls that was built for a glibc before 2.33, as conda's Python is. */
int old_redirected(int version, const char *path, struct stat *status) EXPORTED_AS(__xstat);
int old_redirected64(int version, const char *path, struct stat *status) EXPORTED_AS(__xstat64);

/* No function for this has the same name in every glibc. */
static int ask_kernel(const char *path, struct stat *status) {
    return (int)syscall(SYS_newfstatat, AT_FDCWD, path, status, 0);
}

/* Apart, so that other calls do not need this much of a small stack. */
__attribute__((noinline)) static int in_machine(const char *cards, const char *path, struct stat *status) {
    char own[PATH_MAX];
    if (snprintf(own, sizeof own, "%s/..%s", cards, path) >= (int)sizeof own)
        return ask_kernel(path, status);
    return ask_kernel(own, status);
}

int redirected(const char *path, struct stat *status) {
    static const char prefix[] = "/dev/nvidia";
    const char *cards = path && strncmp(path, prefix, sizeof prefix - 1) == 0 ? getenv("GPUQUOTA_SIM") : NULL;
    return cards ? in_machine(cards, path, status) : ask_kernel(path, status);
}

/* On a 64-bit machine all four have one struct. */
int redirected64(const char *path, struct stat *status) {
    return redirected(path, status);
}

int old_redirected(int version, const char *path, struct stat *status) {
    (void)version;
    return redirected(path, status);
}

int old_redirected64(int version, const char *path, struct stat *status) {
    return old_redirected(version, path, status);
}
