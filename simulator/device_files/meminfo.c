/* Preloaded where a card's memory is the host's, so that /proc/meminfo shows that card. */
#include "card/state.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORTED_AS(symbol) __asm__(#symbol) __attribute__((visibility("default")))
int redirected(const char *path, int flags, ...) EXPORTED_AS(open);
int redirected64(const char *path, int flags, ...) EXPORTED_AS(open64) __attribute__((alias("open")));

/* A file with the figures as they are now, or -1. */
static int describe(struct machine *machine, int card) {
    int file = (int)syscall(SYS_memfd_create, "meminfo", 1U /* close on exec */);
    if (file < 0)
        return -1;
    int64_t total = machine->state->cards[card].total_bytes;
    int64_t available = ledger_capacity(machine, card) - ledger_census(machine, card, NULL).used_bytes;
    available = available > 0 ? available : 0;
    int64_t free = ledger_free(machine, card);
    free = free < available ? free : available;
    const struct {
        const char *name;
        int64_t bytes;
    } lines[] = {{"MemTotal", total},
                 {"MemFree", free},
                 {"MemAvailable", available},
                 {"Buffers", 0},
                 {"Cached", available - free},
                 {"Active", 0},
                 {"Inactive", available - free},
                 {"SwapTotal", 0},
                 {"SwapFree", 0},
                 {"Shmem", 0}};
    for (size_t at = 0; at < sizeof lines / sizeof *lines; at++)
        dprintf(file, "%s: %lld kB\n", lines[at].name, (long long)lines[at].bytes / 1024);
    lseek(file, 0, SEEK_SET);
    return file;
}

int redirected(const char *path, int flags, ...) {
    struct machine *machine = path && strcmp(path, "/proc/meminfo") == 0 ? machine_of_environment() : NULL;
    for (int card = 0; machine && card < machine->state->card_count; card++)
        if (card_is(machine, card, SWITCH_INTEGRATED))
            return describe(machine, card);
    mode_t mode = 0;
    if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE) {
        va_list arguments;
        va_start(arguments, flags);
        mode = va_arg(arguments, mode_t);
        va_end(arguments);
    }
    return openat(AT_FDCWD, path, flags, mode);
}
