/* Preloaded into a broker, this makes SO_PEERCRED answer as gVisor has: with -DASKER the asker's own
 * credentials, and otherwise with a thread's id for the pid. */
#define _GNU_SOURCE
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef ASKER
static struct ucred distort(struct ucred peer) {
    (void)peer;
    return (struct ucred){getpid(), geteuid(), getegid()};
}
#else
/* The newest thread stands for the one that connected. */
static struct ucred distort(struct ucred peer) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/task", peer.pid);
    DIR *threads = opendir(path);
    for (struct dirent *thread; threads && (thread = readdir(threads));)
        peer.pid = atoi(thread->d_name);
    if (threads)
        closedir(threads);
    return peer;
}
#endif

int getsockopt(int fd, int level, int name, void *value, socklen_t *length) {
    int result = (int)syscall(SYS_getsockopt, fd, level, name, value, length);
    if (result == 0 && level == SOL_SOCKET && name == SO_PEERCRED)
        *(struct ucred *)value = distort(*(struct ucred *)value);
    return result;
}
