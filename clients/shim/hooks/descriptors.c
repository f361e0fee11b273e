/* A number may have been used again, and all of the driver's descriptors are of one device file. So each is
 * marked with a lock on a byte of its own, which the kernel drops with the open file. The shim holds no
 * descriptor for this, and nothing else locks a byte so far out. */
#include "hooks/descriptors.h"

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

struct descriptor {
    int fd;
    off_t mark;
    struct descriptor *next;
};

/* Pids repeat between containers, but the nanoseconds since boot do not. */
static off_t new_mark(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (INT64_C(1) << 62) + now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

void descriptors_watch(struct descriptor **list, int fd) {
    int saved_errno = errno;
    descriptors_open(list);
    struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = new_mark(), .l_len = 1};
    struct descriptor *descriptor;
    if (fcntl(fd, F_OFD_SETLK, &lock) == 0 && (descriptor = malloc(sizeof *descriptor))) {
        *descriptor = (struct descriptor){fd, lock.l_start, *list};
        *list = descriptor;
    }
    errno = saved_errno;
}

static bool is_marked(const struct descriptor *descriptor) {
    /* Asked on behalf of the process, to which even the open file's own lock is someone else's. */
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = descriptor->mark, .l_len = 1};
    return fcntl(descriptor->fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

bool descriptors_open(struct descriptor **list) {
    int saved_errno = errno;
    for (struct descriptor **link = list, *descriptor; (descriptor = *link);) {
        if (is_marked(descriptor)) {
            link = &descriptor->next;
        } else {
            *link = descriptor->next;
            free(descriptor);
        }
    }
    errno = saved_errno;
    return *list != NULL;
}
