/* Limits per cgroup. A cgroup is any folder whose cgroup.procs lists pids, so a test needs no real one. */
#include "state.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct cgroup *cgroup_find(struct machine *machine, const char *path, int card, bool create) {
    struct state *state = machine->state;
    for (struct cgroup *cgroup = state->cgroups; cgroup < state->cgroups + state->cgroups_seen; cgroup++) {
        uint64_t in_force = 1;
        if (cgroup->state != in_force)
            continue;
        if (access(cgroup->path, F_OK) != 0) /* its limits went with it */
            atomic_compare_exchange_strong(&cgroup->state, &in_force, 0);
        else if (cgroup->card == card && strcmp(cgroup->path, path) == 0)
            return cgroup;
    }
    for (int index = 0; create && index < MAX_CGROUPS; index++) {
        struct cgroup *cgroup = &state->cgroups[index];
        uint64_t vacant = 0;
        if (!atomic_compare_exchange_strong(&cgroup->state, &vacant, STARTING))
            continue;
        snprintf(cgroup->path, sizeof cgroup->path, "%s", path);
        cgroup->card = card;
        cgroup->soft_bytes = 0;
        cgroup->hard_bytes = UINT64_MAX;
        cgroup->state = 1;
        RAISE_TO(&state->cgroups_seen, index + 1);
        return cgroup;
    }
    return NULL;
}

static bool is_member(const char *path, pid_t pid) {
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%s/cgroup.procs", path);
    FILE *members = fopen(name, "re");
    if (!members)
        return false;
    bool found = false;
    for (int member; !found && fscanf(members, "%d", &member) == 1;)
        found = pid && member == pid;
    fclose(members);
    return found;
}

/* Managed memory is not covered, and shared memory is its owner's. */
int64_t cgroup_used(struct machine *machine, const char *path, int card) {
    struct share *shares = malloc(MAX_PROCESSES * sizeof *shares);
    int count = shares ? ledger_census(machine, card, shares).share_count : 0;
    int64_t used = 0;
    for (struct share *share = shares; count--; share++)
        if (share->process && is_member(path, process_pid(machine, share->process)))
            used += share->private_bytes - share->managed_bytes + share->owned_bytes;
    free(shares);
    return used;
}

void cgroups_narrow(struct machine *machine, int card, int64_t *free_bytes, int64_t *total_bytes) {
    struct state *state = machine->state;
    for (struct cgroup *cgroup = state->cgroups; cgroup < state->cgroups + state->cgroups_seen; cgroup++) {
        uint64_t limit = cgroup->hard_bytes;
        if (cgroup->state != 1 || cgroup->card != card || limit > INT64_MAX ||
            !is_member(cgroup->path, getpid()))
            continue;
        int64_t left = (int64_t)limit - cgroup_used(machine, cgroup->path, card);
        if (left < *free_bytes)
            *free_bytes = left > 0 ? left : 0;
        if ((int64_t)limit < *total_bytes)
            *total_bytes = limit;
    }
}
