/* A file system that hangs: while the file STALL_FLAG exists, calls on any path under STALL_PATH wait. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static void wait_at(const char *path) {
    const char *flag = getenv("STALL_FLAG"), *prefix = getenv("STALL_PATH");
    while (flag && strncmp(path, prefix, strlen(prefix)) == 0 && access(flag, F_OK) == 0)
        usleep(10000);
}

static void wait_on(int fd) {
    char link[32], path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) > 0)
        wait_at(path);
}

int open64(const char *path, int flags, ...) {
    va_list more;
    va_start(more, flags);
    int mode = flags & O_CREAT ? va_arg(more, int) : 0;
    va_end(more);
    wait_at(path);
    return NEXT(open64)(path, flags, mode);
}

#define ON_PATH(name, parameters, arguments) \
    int name parameters { \
        wait_at(path); \
        return NEXT(name) arguments; \
    }
#define ON_FD(name, parameters, arguments) \
    ssize_t name parameters { \
        wait_on(fd); \
        return NEXT(name) arguments; \
    }

#if __GLIBC_PREREQ(2, 33)
ON_PATH(stat64, (const char *path, struct stat64 *found), (path, found))
ON_PATH(lstat64, (const char *path, struct stat64 *found), (path, found))
#endif
ON_FD(write, (int fd, const void *data, size_t size), (fd, data, size))
ON_FD(pwrite, (int fd, const void *data, size_t size, off_t at), (fd, data, size, at))
ON_FD(pwrite64, (int fd, const void *data, size_t size, off64_t at), (fd, data, size, at))
