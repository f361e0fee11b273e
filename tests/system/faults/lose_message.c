/* A preload that makes the process's Nth message to or from the broker fail, as a broken socket does.
 * LOSE_MESSAGE is N. It says "lost" on stderr when it has done so. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static bool is_the_one(int descriptor) {
    static _Atomic long seen;
    int type = 0, error = errno;
    getsockopt(descriptor, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
    errno = error;
    if (type != SOCK_SEQPACKET || ++seen != atol(getenv("LOSE_MESSAGE")))
        return false;
    return write(STDERR_FILENO, "lost\n", 5) > 0;
}

ssize_t send(int descriptor, const void *data, size_t length, int flags) {
    if (is_the_one(descriptor))
        return errno = EPIPE, -1;
    return ((__typeof__(send) *)dlsym(RTLD_NEXT, "send"))(descriptor, data, length, flags);
}

ssize_t sendmsg(int descriptor, const struct msghdr *message, int flags) {
    if (is_the_one(descriptor))
        return errno = EPIPE, -1;
    return ((__typeof__(sendmsg) *)dlsym(RTLD_NEXT, "sendmsg"))(descriptor, message, flags);
}

/* The message is taken and dropped: the broker has acted on a request whose answer never comes. */
ssize_t recvmsg(int descriptor, struct msghdr *message, int flags) {
    ssize_t length = ((__typeof__(recvmsg) *)dlsym(RTLD_NEXT, "recvmsg"))(descriptor, message, flags);
    if (length <= 0 || !is_the_one(descriptor))
        return length;
    struct cmsghdr *rights = CMSG_FIRSTHDR(message);
    if (rights)
        close(*(int *)(void *)CMSG_DATA(rights));
    return errno = ECONNRESET, -1;
}
