/* What a simulated machine's processes share: one mapped file, in the place of the kernel's driver.
 *
 * Nobody ever waits for another process, so there is no lock in it, and no total that a death could
 * leave wrong. Each process writes its own accounts, and a card's use is the sum over those that
 * live (ledger.c). Memory that has been shared is an object, which lives while any holder does.
 */
#pragma once

#include <limits.h>
#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "switches.h"

#define MIB (1LL << 20)

enum { MAX_GPUS = 16, MAX_PROCESSES = 4096, MAX_OBJECTS = 16384, MAX_HOLDERS = 252 };
enum { MAX_FAULTS = 64, MAX_CGROUPS = 256, MAX_HISTORIES = 16384, LANES = 16 };
enum { HOST = -1 }; /* in place of a card's index */

/* An id is a serial number, never used twice, above an index into a table. */
enum { INDEX_BITS = 16 };
static inline int index_of(uint64_t id) {
    return id & ((1 << INDEX_BITS) - 1);
}

/* Marks a table's entry that has been taken but is not filled in yet. */
#define STARTING (1ULL << 63)

struct process {
    _Atomic uint64_t id;    /* 0: free */
    pthread_mutex_t beacon; /* robust, and never waited for: see process_lives */
    pid_t pid;
    ino_t pid_namespace, lock_inode;
    _Atomic pid_t machine_pid; /* 0 until someone in the machine's namespace has seen it */
    atomic_bool busy, has_lanes;
};

/* One process on one card. */
struct account {
    alignas(64) _Atomic int64_t held; /* the top bits name an object that these bytes still include */
    _Atomic int64_t claimed;          /* by an allocation that is not yet sure of its room */
    _Atomic int64_t managed;          /* the part of `held` that NVML leaves out */
    _Atomic int64_t worked_at_us;
    _Atomic int64_t away;                    /* what a checkpoint took off the card, as a negative number */
    _Atomic int64_t lagging, released_at_us; /* the same bytes, which still show for a while */
    atomic_int contexts;
};
enum { MOVING_SHIFT = 48 };

/* What one thread holds in `fast` mode, in cache lines of its own. */
struct lane {
    alignas(128) _Atomic int64_t held[MAX_GPUS];
};

enum object_kind { OBJECT_BLOCK, OBJECT_HANDLE, OBJECT_POOL };

struct object {
    _Atomic uint64_t state; /* its serial number above a count of the holders that have joined; 0: free */
    _Atomic int64_t bytes;
    atomic_int card, kind;
    _Atomic uint64_t creator;
    atomic_int holders_seen;
    struct holder {
        _Atomic uint64_t id; /* of a process or an exported descriptor. The first is the creator's */
        _Atomic int64_t imported;
    } holders[MAX_HOLDERS];
};

enum action { ACTION_COUNT, ACTION_FAIL, ACTION_DELAY, ACTION_BLOCK, ACTION_CRASH };
enum moment { MOMENT_BEFORE, MOMENT_AFTER, MOMENT_MIDWAY };

struct fault {
    _Atomic uint32_t generation; /* odd while in force; blocked callers sleep on it */
    char function[64], tag[32];
    pid_t pid;
    enum action action;
    enum moment moment;
    int64_t value, nth, times;
    _Atomic int64_t calls, hits;
};

struct cgroup {
    _Atomic uint64_t state; /* 0: free, STARTING, or 1 */
    char path[512];
    int card;
    _Atomic uint64_t soft_bytes, hard_bytes;
};

/* In the order of checkpoints.py. */
enum tally {
    TALLY_LOCKS,
    TALLY_CHECKPOINTS,
    TALLY_RESTORES,
    TALLY_UNLOCKS,
    TALLY_RESTORES_WITHOUT_ROOM,
    TALLY_IMAGE_BYTES,
    TALLY_CHECKPOINT_US,
    TALLY_RESTORE_US,
    TALLIES
};

/* One process's checkpoint calls. It outlives the process. */
struct history {
    _Atomic uint64_t process;
    _Atomic pid_t pid;
    atomic_int state; /* a CUprocessState */
    _Atomic int64_t tallies[TALLIES];
};

struct state {
    uint64_t layout; /* the size of this struct in the build that made the file */
    int card_count;
    ino_t pid_namespace;
    _Atomic int64_t switches[SWITCH_COUNT];
    _Atomic uint64_t faults_in_force; /* a bit each */
    atomic_int processes_seen, objects_seen, cgroups_seen, histories_seen;
    struct card {
        int64_t total_bytes;
        unsigned char uuid[16];
        _Atomic int64_t peak_bytes;
        _Atomic int64_t stale_bytes; /* the dead's pages, where the system keeps them */
        _Atomic uint64_t growths;    /* counted before each, so that a sum can tell that it was overtaken */
    } cards[MAX_GPUS];
    _Atomic uint64_t last_serial;
    struct fault faults[MAX_FAULTS];
    struct cgroup cgroups[MAX_CGROUPS];
    struct process processes[MAX_PROCESSES];
    struct account accounts[MAX_GPUS][MAX_PROCESSES];
    struct lane lanes[MAX_PROCESSES][LANES];
    struct object objects[MAX_OBJECTS];
    struct history histories[MAX_HISTORIES];
};

/* One process's view. It keeps no descriptor, so a program may close all of its own. */
struct machine {
    struct state *state;
    char folder[PATH_MAX - 128];
    uint32_t closed_cards; /* a bit for each that GPUQUOTA_SIM_CARDS leaves out, as a device cgroup would */
    _Atomic uint64_t pids[MAX_PROCESSES]; /* of processes in other namespaces, below their serial numbers */
};

static inline int64_t machine_switch(const struct machine *machine, int index) {
    return atomic_load_explicit(&machine->state->switches[index], memory_order_relaxed);
}

/* For a switch that has a bit for each card. */
static inline bool card_is(const struct machine *machine, int card, int index) {
    return machine_switch(machine, index) >> card & 1;
}

#define RAISE_TO(atomic, value)                                                                              \
    do {                                                                                                     \
        __typeof__(*(atomic) + 0) seen = *(atomic), wanted = (value);                                        \
        while (seen < wanted && !atomic_compare_exchange_weak(atomic, &seen, wanted)) {                      \
        }                                                                                                    \
    } while (0)

/* machine.c */
bool machine_open(struct machine *machine, const char *folder, bool create);
/* The machine that GPUQUOTA_SIM names, or NULL. Each library opens it once. */
struct machine *machine_of_environment(void);
uint64_t machine_serial(struct machine *machine);
/* A file in the folder of the process or object `id`. */
void machine_path(const struct machine *machine, char path[PATH_MAX], uint64_t id, const char *name);
bool machine_make_folder(const struct machine *machine, uint64_t id);
void machine_remove_folder(const struct machine *machine, uint64_t id);
/* Opens a file for writing. If it is new, every user may too. */
int open_for_all(const char *path);
bool file_is_locked(const char *path);
ino_t own_pid_namespace(void);
int64_t now_us(void);
void sleep_us(int64_t microseconds);
/* The cards that this process may open are numbered from 0. Both give -1 for any other. */
int card_number(const struct machine *machine, int card);
int card_with_number(const struct machine *machine, long number);
int open_card_count(const struct machine *machine);
void card_name(const struct machine *machine, int card, char *name, size_t size);
static inline int card_pci_bus(int card) {
    return card + 1;
}
/* The card with that PCI address, or -1. */
int card_at_pci_address(const struct machine *machine, const char *address);
void card_uuid_text(const struct machine *machine, int card, char text[41]);
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);

/* processes.c */
/* Enters this process in the table. Returns its id, or 0. */
uint64_t process_join(struct machine *machine);
/* Has the calling thread carry the beacon, if the one that did has ended. */
void process_relight(struct machine *machine, uint64_t id);
void processes_sweep(struct machine *machine);
/* Its pid in the caller's namespace, or 0 if it has none there. */
pid_t process_pid(struct machine *machine, uint64_t id);
static inline bool process_listed(const struct machine *machine, uint64_t id) {
    return id && machine->state->processes[index_of(id)].id == id;
}

/* objects.c */
/* Returns the id of an object that is not counted until it is published, or 0. */
uint64_t object_create(struct machine *machine, uint64_t creator, int card, enum object_kind kind);
void object_publish(struct machine *machine, uint64_t id);
/* NULL once it is gone. */
struct object *object_find(struct machine *machine, uint64_t id);
/* Returns the place that `holder` now has in the object. NULL if that is gone or has no more room. */
struct holder *object_hold(struct machine *machine, uint64_t id, uint64_t holder);
void object_let_go(struct machine *machine, uint64_t id, struct holder *holder);
/* A descriptor that holds the object until its last copy is closed, and carries `note`. Or -1. */
int object_export(struct machine *machine, uint64_t id, const void *note, size_t size);
/* The object that such a descriptor holds, or 0. */
uint64_t object_of_descriptor(struct machine *machine, int descriptor, enum object_kind kind, void *note,
                              size_t size);
void objects_sweep(struct machine *machine);

/* ledger.c */
struct share {
    uint64_t process;        /* 0: no process has this index */
    int64_t private_bytes;   /* never shared */
    int64_t managed_bytes;   /* a part of private_bytes */
    int64_t owned_bytes;     /* shared, and counted for this process */
    int64_t imported_bytes;  /* made by another process, and mapped here */
    int64_t inherited_bytes; /* the part of imported_bytes that is also in owned_bytes */
    int64_t phantom_bytes;   /* free since a checkpoint, and still shown as its own */
};

struct census {
    int64_t used_bytes, claimed_bytes, phantom_bytes;
    int share_count;
};

/* Forgets the dead, and counts the rest. `shares`, if given, has MAX_PROCESSES entries. */
struct census ledger_census(struct machine *machine, int card, struct share *shares);
/* What the process at that index has on the card and has never shared. */
int64_t ledger_private(const struct machine *machine, int card, int index);
/* What a checkpoint has released and NVML still shows. */
int64_t ledger_lagging(const struct machine *machine, int card, int index);
/* What CUDA calls the card's size, and how much of that processes can have. */
int64_t ledger_size(const struct machine *machine, int card);
int64_t ledger_capacity(const struct machine *machine, int card);
/* What shows as free. Pages that the system would give up for an allocation do not. */
int64_t ledger_free(struct machine *machine, int card);
/* Adds to `counter`, which is the process's or an object's, if the card has room. One thread at a time. */
bool ledger_charge(struct machine *machine, uint64_t process, int card, _Atomic int64_t *counter,
                   int64_t bytes);
/* Publishes an object, whose bytes the process has been charged for, without counting them twice. */
void ledger_move(struct machine *machine, uint64_t process, uint64_t object, int64_t bytes);

/* cgroups.c */
struct cgroup *cgroup_find(struct machine *machine, const char *path, int card, bool create);
int64_t cgroup_used(struct machine *machine, const char *path, int card);
/* Lowers the two figures to what the hard limits on the caller's cgroups leave of them. */
void cgroups_narrow(struct machine *machine, int card, int64_t *free_bytes, int64_t *total_bytes);

/* faults.c */
static inline bool calls_are_watched(const struct machine *machine) {
    return atomic_load_explicit(&machine->state->faults_in_force, memory_order_relaxed) ||
           machine_switch(machine, SWITCH_TRACE);
}
/* Applies the faults on a call at that moment of it. Returns the result that one forces, or 0. */
int faults_apply(struct machine *machine, const char *symbol, enum moment moment);
void fault_end(struct machine *machine, int index);
