/* Which processes live.
 *
 * A process locks a file, maps it, and closes the descriptor. The mapping keeps the lock, a forked
 * child inherits it, and the kernel drops it when the last of them has ended or called exec. That is
 * the life of a real driver's device file, and it needs no pid.
 */
#include "state.h"

#include <errno.h>
#include <linux/futex.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Testing the lock takes three system calls. While a thread holds the robust mutex, which the kernel
 * marks when that thread ends, one load is proof enough. */
static bool beacon_shines(struct process *process) {
    return __atomic_load_n(&process->beacon.__data.__lock, __ATOMIC_RELAXED) & FUTEX_TID_MASK;
}

static bool process_lives(struct machine *machine, uint64_t id) {
    if (!(id & STARTING) && beacon_shines(&machine->state->processes[index_of(id)]))
        return true;
    char path[PATH_MAX];
    machine_path(machine, path, id, "alive");
    return file_is_locked(path);
}

void process_relight(struct machine *machine, uint64_t id) {
    struct process *process = &machine->state->processes[index_of(id)];
    void *head = NULL;
    size_t size;
    if (beacon_shines(process) || syscall(SYS_get_robust_list, 0, &head, &size) != 0 || !head)
        return; /* some sandboxes would never put it out */
    if (pthread_mutex_trylock(&process->beacon) == EOWNERDEAD)
        pthread_mutex_consistent(&process->beacon);
}

static void bury(struct machine *machine, int index, uint64_t id) {
    struct state *state = machine->state;
    int64_t held[MAX_GPUS] = {0}; /* read first: the next process may take the place at once */
    for (int card = 0; card < state->card_count; card++)
        if (card_is(machine, card, SWITCH_KEEPS_DEAD_PAGES) && !(id & STARTING))
            held[card] = ledger_private(machine, card, index);
    if (!atomic_compare_exchange_strong(&state->processes[index].id, &id, 0))
        return;
    for (int card = 0; card < state->card_count; card++)
        state->cards[card].stale_bytes += held[card];
    machine_remove_folder(machine, id);
}

void processes_sweep(struct machine *machine) {
    struct state *state = machine->state;
    for (int index = 0, seen = state->processes_seen; index < seen; index++) {
        uint64_t id = state->processes[index].id;
        if (id && !process_lives(machine, id))
            bury(machine, index, id);
    }
}

/* Returns the inode of the locked file, or 0. */
static ino_t lock_for_life(struct machine *machine, uint64_t id) {
    char path[PATH_MAX];
    machine_path(machine, path, id, "alive");
    int file = machine_make_folder(machine, id) ? open_for_all(path) : -1;
    if (file < 0)
        return 0;
    struct stat status;
    bool locked = fstat(file, &status) == 0 && flock(file, LOCK_EX | LOCK_NB) == 0 &&
                  mmap(NULL, 1, PROT_NONE, MAP_SHARED, file, 0) != MAP_FAILED;
    close(file);
    return locked ? status.st_ino : 0;
}

/* This process's pid in the namespace that /proc shows. */
static pid_t pid_in_proc(void) {
    char text[16] = "";
    return readlink("/proc/self", text, sizeof text - 1) > 0 ? atoi(text) : 0;
}

static void fill_in(struct state *state, int index, ino_t lock_inode) {
    struct process *process = &state->processes[index];
    for (int card = 0; card < state->card_count; card++) {
        struct account *account = &state->accounts[card][index];
        account->held = account->claimed = account->managed = account->worked_at_us = 0;
        account->away = account->lagging = account->contexts = 0;
        for (int lane = 0; process->has_lanes && lane < LANES; lane++)
            state->lanes[index][lane].held[card] = 0;
    }
    process->has_lanes = process->busy = false;
    process->pid = getpid();
    process->pid_namespace = own_pid_namespace();
    process->lock_inode = lock_inode;
    pid_t outer = pid_in_proc();
    process->machine_pid = process->pid_namespace == state->pid_namespace ? process->pid
                           : outer != process->pid                        ? outer
                                                                          : 0;
    pthread_mutexattr_t robust;
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
    pthread_mutex_init(&process->beacon, &robust);
    pthread_mutexattr_destroy(&robust);
}

uint64_t process_join(struct machine *machine) {
    struct state *state = machine->state;
    uint64_t serial = machine_serial(machine) << INDEX_BITS;
    ino_t lock_inode = lock_for_life(machine, serial);
    if (!lock_inode)
        return 0;
    processes_sweep(machine);
    for (int index = 0; index < MAX_PROCESSES; index++) {
        uint64_t id = serial | index, vacant = 0;
        if (!atomic_compare_exchange_strong(&state->processes[index].id, &vacant, id | STARTING))
            continue;
        RAISE_TO(&state->processes_seen, index + 1);
        fill_in(state, index, lock_inode);
        process_relight(machine, id);
        state->processes[index].id = id;
        return id;
    }
    errno = EUSERS;
    return 0;
}

/* The kernel lists each lock with its taker's pid, translated for the reader. */
static pid_t pid_of_lock(ino_t inode) {
    FILE *locks = pid_in_proc() == getpid() ? fopen("/proc/locks", "re") : NULL;
    if (!locks)
        return 0;
    char line[256];
    int found = 0, pid;
    unsigned long long number;
    while (!found && fgets(line, sizeof line, locks))
        if (sscanf(line, "%*d: FLOCK %*s WRITE %d %*x:%*x:%llu", &pid, &number) == 2 && number == inode)
            found = pid;
    fclose(locks);
    return found > 0 ? found : 0;
}

static ino_t caller_namespace(void) {
    static _Thread_local pid_t pid;
    static _Thread_local ino_t namespace;
    if (pid != getpid()) { /* only a fork can change it */
        pid = getpid();
        namespace = own_pid_namespace();
    }
    return namespace;
}

pid_t process_pid(struct machine *machine, uint64_t id) {
    struct process *process = &machine->state->processes[index_of(id)];
    ino_t namespace = caller_namespace();
    if (process->pid_namespace == namespace)
        return process->pid;
    uint64_t known = machine->pids[index_of(id)], serial = id >> INDEX_BITS;
    if (known >> 24 == serial)
        return known & 0xffffff;
    pid_t pid = pid_of_lock(process->lock_inode);
    if (pid)
        machine->pids[index_of(id)] = serial << 24 | pid;
    if (pid && namespace == machine->state->pid_namespace)
        process->machine_pid = pid;
    return pid;
}
