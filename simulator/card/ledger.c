/* How much of a card is held, and by whom. */
#include "state.h"

#include <unistd.h>

enum { MAX_RECOUNTS = 100, MAX_CLAIMS = 20, REPORTED_LAG_US = 1000000 };

int64_t ledger_size(const struct machine *machine, int card) {
    int64_t bytes = machine->state->cards[card].total_bytes - machine_switch(machine, SWITCH_RESERVED_BYTES);
    return card_is(machine, card, SWITCH_MIG) ? bytes / 2 : bytes;
}

int64_t ledger_capacity(const struct machine *machine, int card) {
    bool shared = card_is(machine, card, SWITCH_INTEGRATED);
    return ledger_size(machine, card) - (shared ? machine_switch(machine, SWITCH_HOST_USED_BYTES) : 0);
}

int64_t ledger_free(struct machine *machine, int card) {
    struct census census = ledger_census(machine, card, NULL);
    int64_t bytes = ledger_capacity(machine, card) - census.used_bytes - census.phantom_bytes;
    if (card_is(machine, card, SWITCH_KEEPS_DEAD_PAGES))
        bytes -= machine->state->cards[card].stale_bytes;
    if (card_is(machine, card, SWITCH_INTEGRATED))
        bytes -= machine_switch(machine, SWITCH_HOST_CACHE_BYTES);
    return bytes > 0 ? bytes : 0;
}

static int64_t private_bytes(const struct state *state, int card, int index, int64_t held) {
    held = (held & ((1LL << MOVING_SHIFT) - 1)) + state->accounts[card][index].away;
    for (int lane = 0; state->processes[index].has_lanes && lane < LANES; lane++)
        held += state->lanes[index][lane].held[card];
    return held > 0 ? held : 0; /* a free in `fast` mode may overtake a checkpoint */
}

int64_t ledger_private(const struct machine *machine, int card, int index) {
    return private_bytes(machine->state, card, index, machine->state->accounts[card][index].held);
}

/* Worked out at each look, so that a test can end the lag with its switch. */
int64_t ledger_lagging(const struct machine *machine, int card, int index) {
    const struct account *account = &machine->state->accounts[card][index];
    int64_t bytes = account->lagging;
    if (!bytes)
        return 0;
    double lag_us = machine_switch(machine, SWITCH_CHECKPOINT_LAG_MS) * 1e3;
    if (lag_us < 0)
        lag_us = REPORTED_LAG_US / 100.0 * machine_switch(machine, SWITCH_CHECKPOINT_TIME_PERCENT);
    return now_us() - account->released_at_us < lag_us ? bytes : 0;
}

/* It belongs to its creator, and once that has let go, to the first importer. */
static void attribute(struct machine *machine, struct object *object, int64_t bytes, struct share *shares,
                      int count) {
    bool owned = false;
    for (int at = 0, seen = object->holders_seen; at < seen; at++) {
        uint64_t id = object->holders[at].id;
        if (index_of(id) >= count || shares[index_of(id)].process != id || !process_listed(machine, id))
            continue;
        struct share *share = &shares[index_of(id)];
        int64_t imported = at ? object->holders[at].imported : 0;
        share->imported_bytes += imported;
        if (!owned) {
            share->owned_bytes += bytes;
            share->inherited_bytes += imported;
            owned = true;
        }
    }
}

static struct census count(struct machine *machine, int card, struct share *shares) {
    struct state *state = machine->state;
    struct census census = {.share_count = state->processes_seen};
    uint16_t moving[MAX_PROCESSES];
    for (int index = 0; index < census.share_count; index++) {
        struct process *process = &state->processes[index];
        struct account *account = &state->accounts[card][index];
        struct share share = {0};
        uint64_t id = process->id;
        moving[index] = 0;
        if (id && !(id & STARTING)) {
            census.claimed_bytes += account->claimed; /* first, as a claim ends after it is held */
            int64_t held = account->held;
            moving[index] = held >> MOVING_SHIFT;
            held = private_bytes(state, card, index, held);
            int64_t lagging = ledger_lagging(machine, card, index);
            share = (struct share){.process = id, .private_bytes = held, .managed_bytes = account->managed};
            if (lagging && !held) /* a checkpoint sets the lag first, and releases next */
                *(machine_switch(machine, SWITCH_LAG_HOLDS_MEMORY) ? &share.private_bytes
                                                                   : &share.phantom_bytes) = lagging;
            census.used_bytes += share.private_bytes;
            census.phantom_bytes += share.phantom_bytes;
        }
        if (shares)
            shares[index] = share;
    }
    for (int index = 0, seen = state->objects_seen; index < seen; index++) {
        struct object *object = &state->objects[index];
        uint64_t life = object->state;
        if (!life || life & STARTING || object->card != card)
            continue;
        int creator = index_of(object->creator);
        if (creator < census.share_count && moving[creator] == index + 1)
            continue;
        int64_t bytes = object->bytes;
        census.used_bytes += bytes;
        if (shares)
            attribute(machine, object, bytes, shares, census.share_count);
    }
    return census;
}

/* Summing takes time, in which bytes that one process frees could be counted again for another. */
static struct census settled_count(struct machine *machine, int card, struct share *shares) {
    _Atomic uint64_t *growths = &machine->state->cards[card].growths;
    for (int attempt = 1;; attempt++) {
        uint64_t before = *growths;
        struct census census = count(machine, card, shares);
        if (*growths == before || attempt == MAX_RECOUNTS)
            return census;
    }
}

struct census ledger_census(struct machine *machine, int card, struct share *shares) {
    processes_sweep(machine);
    objects_sweep(machine);
    return settled_count(machine, card, shares);
}

/* Two that race for the last room each see the other's claim, so both step back and try again. A claim
 * that stays is a stopped process's, which came first. */
static bool claim(struct machine *machine, uint64_t process, int card, int64_t bytes) {
    struct account *account = &machine->state->accounts[card][index_of(process)];
    int64_t capacity = ledger_capacity(machine, card);
    for (int attempt = 1; attempt <= MAX_CLAIMS; attempt++) {
        int64_t room = capacity - ledger_census(machine, card, NULL).used_bytes, total = capacity;
        cgroups_narrow(machine, card, &room, &total);
        if (bytes > room)
            return false;
        account->claimed = bytes;
        struct census census = settled_count(machine, card, NULL);
        if (census.used_bytes + census.claimed_bytes <= capacity)
            return true;
        account->claimed = 0;
        usleep((now_us() + 97 * process) % (200 * attempt));
    }
    return false;
}

bool ledger_charge(struct machine *machine, uint64_t process, int card, _Atomic int64_t *counter,
                   int64_t bytes) {
    struct state *state = machine->state;
    process_relight(machine, process);
    if (!claim(machine, process, card, bytes))
        return false;
    state->cards[card].growths++;
    *counter += bytes;
    state->accounts[card][index_of(process)].claimed = 0;
    int64_t used = settled_count(machine, card, NULL).used_bytes,
            left = ledger_capacity(machine, card) - used;
    RAISE_TO(&state->cards[card].peak_bytes, used);
    if (state->cards[card].stale_bytes > left) /* the system gives them up only under pressure */
        state->cards[card].stale_bytes = left > 0 ? left : 0;
    return true;
}

void ledger_move(struct machine *machine, uint64_t process, uint64_t id, int64_t bytes) {
    struct state *state = machine->state;
    struct object *object = &state->objects[index_of(id)];
    object->bytes = bytes;
    if (object->card == HOST) {
        object_publish(machine, id);
        return;
    }
    _Atomic int64_t *held = &state->accounts[object->card][index_of(process)].held;
    int64_t mark = (int64_t)(index_of(id) + 1) << MOVING_SHIFT;
    *held += mark;
    state->cards[object->card].growths++;
    object_publish(machine, id);
    *held -= mark + bytes;
}
