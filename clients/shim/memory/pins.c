/* A duplicate shares its original's open file, so a mark on that finds every copy, even in a child that was
 * forked in the middle of an import. A fork therefore never has to wait for one. */
#include "memory/pins.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/keeper.h"

static _Atomic bool expected;

struct census {
    bool taken;
    unsigned open, pins;
};

/* Safe in a forked child: opendir would allocate. */
static struct census each_pin(void (*visit)(int fd)) {
    struct census census = {0};
    int folder = open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return census;
    _Alignas(struct dirent64) char entries[2048];
    long length;
    while ((length = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0)
        for (char *at = entries; at < entries + length; at += ((struct dirent64 *)at)->d_reclen) {
            const char *digit = ((struct dirent64 *)at)->d_name;
            int fd = 0;
            if (*digit == '.')
                continue;
            while (*digit)
                fd = 10 * fd + (*digit++ - '0');
            census.open++;
            if (fcntl(fd, F_GETSIG) != (int)WIRE_PIN_MARK)
                continue;
            census.pins++;
            if (visit)
                visit(fd);
        }
    close(folder);
    census.taken = length == 0;
    return census;
}

void pins_expect(void) {
    expected = true;
}

bool pins_mark(int fd) {
    return fcntl(fd, F_SETSIG, (int)WIRE_PIN_MARK) == 0;
}

static void close_on_exec(int fd) {
    fcntl(fd, F_SETFD, FD_CLOEXEC);
}

bool pins_close_on_exec(void) {
    return each_pin(close_on_exec).taken;
}

bool pins_have_room(void) {
    struct rlimit limit;
    struct census census = each_pin(NULL);
    if (!census.taken || getrlimit(RLIMIT_NOFILE, &limit) != 0)
        return false;
    /* However high the limit is, a program that calls select needs low numbers. */
    rlim_t low_numbers = limit.rlim_cur < FD_SETSIZE ? limit.rlim_cur : FD_SETSIZE;
    return census.pins < low_numbers / 4 && census.open < limit.rlim_cur / 4 * 3;
}

/* The number stays taken, because the driver still believes in it and may close it. */
static void blank(int fd) {
    close(fd); /* first, in case no other number is free */
    int null = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (null >= 0 && null != fd) {
        dup3(null, fd, O_CLOEXEC);
        close(null);
    }
}

static void drop_pins(void) {
    if (expected)
        each_pin(blank);
    expected = false;
}

KEEPER(.forked = drop_pins)
