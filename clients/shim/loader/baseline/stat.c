/* glibc exports these only from 2.33 on. On both architectures its struct is the kernel's. */
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define HIDDEN __attribute__((visibility("hidden")))

HIDDEN int fstatat(int folder, const char *path, struct stat *status, int flags) {
    return (int)syscall(SYS_newfstatat, folder, path, status, flags);
}

HIDDEN int fstat(int file, struct stat *status) {
    return (int)syscall(SYS_fstat, file, status);
}

HIDDEN int stat(const char *path, struct stat *status) {
    return fstatat(AT_FDCWD, path, status, 0);
}

HIDDEN int lstat(const char *path, struct stat *status) {
    return fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
