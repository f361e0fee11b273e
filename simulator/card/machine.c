/* The machine's folder: the state file, and a folder for each process and object. */
#include "state.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

void say(const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "simulated GPU: %s\n", text);
}

int open_for_all(const char *path) {
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0 && errno == ENOENT && (file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666)) >= 0)
        fchmod(file, 0666);
    return file;
}

bool file_is_locked(const char *path) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return errno != ENOENT; /* being out of descriptors proves nothing */
    bool locked = flock(file, LOCK_SH | LOCK_NB) != 0;
    close(file);
    return locked;
}

bool machine_open(struct machine *machine, const char *folder, bool create) {
    char path[PATH_MAX];
    if (snprintf(machine->folder, sizeof machine->folder, "%s", folder) >= (int)sizeof machine->folder) {
        errno = ENAMETOOLONG;
        return false;
    }
    snprintf(path, sizeof path, "%s/state", machine->folder);
    int file = create ? open_for_all(path) : open(path, O_RDWR | O_CLOEXEC);
    if (file < 0)
        return false;
    struct state *state = MAP_FAILED;
    if (!create || ftruncate(file, sizeof *state) == 0)
        state = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (state == MAP_FAILED)
        return false;
    madvise(state, sizeof *state, MADV_RANDOM); /* nearly all of it is holes, not worth reading ahead */
    if (create)
        state->layout = sizeof *state;
    if (state->layout != sizeof *state) {
        munmap(state, sizeof *state);
        errno = EPROTO;
        return false;
    }
    machine->state = state;
    return true;
}

static struct machine own_machine;

static uint32_t cards_left_out(const char *list) {
    uint32_t closed = list ? ~0U : 0;
    for (char *end; list; list = *end == ',' ? end + 1 : NULL) {
        unsigned long card = strtoul(list, &end, 10);
        if (end > list && card < MAX_GPUS)
            closed &= ~(1U << card);
    }
    return closed;
}

static void open_own_machine(void) {
    own_machine.closed_cards = cards_left_out(getenv("GPUQUOTA_SIM_CARDS"));
    const char *folder = getenv("GPUQUOTA_SIM");
    if (folder && !machine_open(&own_machine, folder, false))
        say("cannot open the cards in %s: %s", folder,
            errno == EPROTO ? "another version of the simulator made them" : strerror(errno));
}

struct machine *machine_of_environment(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_own_machine);
    return own_machine.state ? &own_machine : NULL;
}

uint64_t machine_serial(struct machine *machine) {
    return ++machine->state->last_serial;
}

void machine_path(const struct machine *machine, char path[PATH_MAX], uint64_t id, const char *name) {
    snprintf(path, PATH_MAX, "%s/%" PRIu64 "/%.64s", machine->folder,
             (uint64_t)(id & ~STARTING) >> INDEX_BITS, name);
}

bool machine_make_folder(const struct machine *machine, uint64_t id) {
    char path[PATH_MAX];
    machine_path(machine, path, id, "");
    return mkdir(path, 0777) == 0 && chmod(path, 0777) == 0;
}

void machine_remove_folder(const struct machine *machine, uint64_t id) {
    char path[PATH_MAX];
    machine_path(machine, path, id, "");
    DIR *folder = opendir(path);
    if (!folder)
        return;
    for (struct dirent *entry; (entry = readdir(folder));)
        if (entry->d_name[0] != '.')
            unlinkat(dirfd(folder), entry->d_name, 0);
    closedir(folder);
    rmdir(path);
}

ino_t own_pid_namespace(void) {
    struct stat status;
    return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

int64_t now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

void sleep_us(int64_t microseconds) {
    struct timespec left = {microseconds / 1000000, microseconds % 1000000 * 1000};
    while (nanosleep(&left, &left) != 0 && errno == EINTR) {
    }
}

static int open_cards_below(const struct machine *machine, int card) {
    return __builtin_popcount(~machine->closed_cards & ((1U << card) - 1));
}

int card_number(const struct machine *machine, int card) {
    return machine->closed_cards >> card & 1 ? -1 : open_cards_below(machine, card);
}

int card_with_number(const struct machine *machine, long number) {
    for (int card = 0; number >= 0 && card < machine->state->card_count; card++)
        if (card_number(machine, card) == number)
            return card;
    return -1;
}

int open_card_count(const struct machine *machine) {
    return open_cards_below(machine, machine->state->card_count);
}

void card_name(const struct machine *machine, int card, char *name, size_t size) {
    snprintf(name, size, "Simulated GPU %.4gGiB", machine->state->cards[card].total_bytes / (1024.0 * MIB));
}

int card_at_pci_address(const struct machine *machine, const char *address) {
    unsigned domain, bus, device;
    if (sscanf(address, "%x:%x:%x", &domain, &bus, &device) != 3) {
        domain = 0;
        if (sscanf(address, "%x:%x", &bus, &device) != 2)
            return -1;
    }
    for (int card = 0; card < machine->state->card_count; card++)
        if (!domain && !device && (int)bus == card_pci_bus(card))
            return card;
    return -1;
}

void card_uuid_text(const struct machine *machine, int card, char text[41]) {
    text += sprintf(text, "GPU");
    for (int at = 0; at < 16; at++) {
        bool starts_group = at == 0 || at == 4 || at == 6 || at == 8 || at == 10;
        text += sprintf(text, starts_group ? "-%02x" : "%02x", machine->state->cards[card].uuid[at]);
    }
}
