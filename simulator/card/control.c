/* What control.py calls: making a machine, watching it and disturbing it. */
#include "state.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#pragma GCC visibility push(default)

struct machine *control_create(const char *folder, int count, const int64_t *sizes, const char *uuids) {
    struct machine *machine = calloc(1, sizeof *machine);
    if (!machine || !machine_open(machine, folder, true)) {
        free(machine);
        return NULL;
    }
    machine->state->card_count = count;
    machine->state->pid_namespace = own_pid_namespace();
    for (int index = 0; index < count; index++) {
        struct card *card = &machine->state->cards[index];
        card->total_bytes = sizes[index];
        memcpy(card->uuid, uuids + index * sizeof card->uuid, sizeof card->uuid);
    }
    return machine;
}

void control_close(struct machine *machine) {
    munmap(machine->state, sizeof *machine->state);
    free(machine);
}

void control_set(struct machine *machine, int index, int64_t value) {
    machine->state->switches[index] = value;
}

int64_t control_used(struct machine *machine, int card) {
    return ledger_census(machine, card, NULL).used_bytes;
}

int64_t control_peak(struct machine *machine, int card) {
    return machine->state->cards[card].peak_bytes;
}

void control_reset_peak(struct machine *machine, int card) {
    machine->state->cards[card].peak_bytes = 0;
    RAISE_TO(&machine->state->cards[card].peak_bytes, control_used(machine, card));
}

int control_processes(struct machine *machine, int card, int imported, int64_t *pids, int64_t *sizes) {
    static _Thread_local struct share shares[MAX_PROCESSES];
    int found = 0, count = ledger_census(machine, card, shares).share_count;
    for (struct share *share = shares; share < shares + count; share++) {
        sizes[found] = imported ? share->imported_bytes - share->inherited_bytes
                                : share->private_bytes + share->owned_bytes;
        if (sizes[found])
            pids[found++] = process_pid(machine, share->process);
    }
    return found;
}

int control_set_busy(struct machine *machine, int pid, int busy) {
    bool found = false;
    processes_sweep(machine);
    for (int index = 0; index < machine->state->processes_seen; index++) {
        struct process *process = &machine->state->processes[index];
        uint64_t id = process->id;
        if (id && !(id & STARTING) && process_pid(machine, id) == pid) {
            process->busy = busy;
            found = true;
        }
    }
    return found;
}

/* Adds up the tallies of that pid, or with 0 of all. Returns the state of the last that it finds. */
int control_checkpoints(struct machine *machine, int pid, int64_t *tallies) {
    int state = 0, seen = machine->state->histories_seen;
    for (int index = 0; index < seen && index < MAX_HISTORIES; index++) {
        struct history *history = &machine->state->histories[index];
        uint64_t id = history->process;
        if (!history->pid && process_listed(machine, id))
            history->pid = process_pid(machine, id);
        if (pid && history->pid != pid)
            continue;
        state = history->state;
        for (int tally = 0; tally < TALLIES; tally++)
            tallies[tally] += history->tallies[tally];
    }
    return state;
}

int control_add_fault(struct machine *machine, const char *function, const char *tag, int pid, int action,
                      int64_t value, int64_t nth, int64_t times, int moment) {
    for (int index = 0; index < MAX_FAULTS; index++) {
        if (atomic_fetch_or(&machine->state->faults_in_force, 1ULL << index) & 1ULL << index)
            continue;
        struct fault *fault = &machine->state->faults[index];
        snprintf(fault->function, sizeof fault->function, "%s", function);
        snprintf(fault->tag, sizeof fault->tag, "%s", tag);
        fault->pid = pid;
        fault->action = action;
        fault->value = value;
        fault->nth = nth;
        fault->times = times;
        fault->moment = moment;
        fault->calls = fault->hits = 0;
        fault->generation++;
        return index;
    }
    return -1;
}

void control_remove_fault(struct machine *machine, int index) {
    fault_end(machine, index);
}

int64_t control_fault_calls(struct machine *machine, int index) {
    return machine->state->faults[index].calls;
}

int64_t control_fault_hits(struct machine *machine, int index) {
    return machine->state->faults[index].hits;
}
