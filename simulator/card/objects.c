/* Memory that has been shared. It lives while a process or an exported descriptor holds it. */
#include "state.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/uio.h>
#include <unistd.h>

/* Marks the id of a holder that is a descriptor: a locked file, which starts with a `struct ticket`. */
#define TICKET (1ULL << 62)

struct ticket {
    char magic[8];
    uint64_t object;
};
static const char MAGIC[8] = "sim-gpu";

static uint64_t id_of(uint64_t state, int index) {
    return (state >> INDEX_BITS << INDEX_BITS) | index;
}

static void ticket_path(struct machine *machine, char path[PATH_MAX], uint64_t object, uint64_t ticket) {
    char name[32];
    snprintf(name, sizeof name, "ticket%" PRIu64, (uint64_t)(ticket & ~TICKET));
    machine_path(machine, path, object, name);
}

/* Forgets a descriptor whose last copy has been closed. */
static bool ticket_is_open(struct machine *machine, uint64_t object, struct holder *holder) {
    uint64_t ticket = holder->id;
    if (!(ticket & TICKET))
        return false;
    char path[PATH_MAX];
    ticket_path(machine, path, object, ticket);
    if (file_is_locked(path))
        return true;
    if (object_find(machine, object) && atomic_compare_exchange_strong(&holder->id, &ticket, 0))
        unlink(path);
    return false;
}

static bool dead_importers_pin(struct machine *machine, struct object *object) {
    return object->kind == OBJECT_POOL && !machine_switch(machine, SWITCH_KILLED_IMPORTER_RELEASES) &&
           process_listed(machine, object->creator);
}

static bool is_held(struct machine *machine, uint64_t id, struct object *object) {
    uint64_t creator = object->holders[0].id;
    if (object->kind == OBJECT_POOL && !machine_switch(machine, SWITCH_IMPORTER_SURVIVES_EXPORTER) &&
        creator && !process_listed(machine, creator))
        return false;
    int seen = object->holders_seen;
    for (int at = 0; at < seen; at++) {
        uint64_t holder = object->holders[at].id;
        if (holder && !(holder & TICKET) &&
            (process_listed(machine, holder) || dead_importers_pin(machine, object)))
            return true;
    }
    for (int at = 0; at < seen; at++)
        if (ticket_is_open(machine, id, &object->holders[at]))
            return true;
    return false;
}

/* A holder that joins during the look changes `state`, so the exchange fails and the object stays. */
static void sweep(struct machine *machine, int index) {
    struct object *object = &machine->state->objects[index];
    uint64_t state = object->state;
    if (state && !(state & STARTING) && !is_held(machine, id_of(state, index), object) &&
        atomic_compare_exchange_strong(&object->state, &state, 0))
        machine_remove_folder(machine, state);
}

void objects_sweep(struct machine *machine) {
    for (int index = 0, seen = machine->state->objects_seen; index < seen; index++)
        sweep(machine, index);
}

uint64_t object_create(struct machine *machine, uint64_t creator, int card, enum object_kind kind) {
    uint64_t serial = machine_serial(machine) << INDEX_BITS;
    if (!machine_make_folder(machine, serial))
        return 0;
    for (int index = 0; index < MAX_OBJECTS; index++) {
        struct object *object = &machine->state->objects[index];
        uint64_t vacant = 0;
        if (!atomic_compare_exchange_strong(&object->state, &vacant, serial | STARTING))
            continue;
        RAISE_TO(&machine->state->objects_seen, index + 1);
        for (int at = 0; at < object->holders_seen; at++)
            object->holders[at].id = 0;
        object->holders_seen = 1;
        object->bytes = 0;
        object->card = card;
        object->kind = kind;
        object->creator = object->holders[0].id = creator;
        return serial | index;
    }
    machine_remove_folder(machine, serial);
    return 0;
}

void object_publish(struct machine *machine, uint64_t id) {
    machine->state->objects[index_of(id)].state &= ~STARTING;
}

struct object *object_find(struct machine *machine, uint64_t id) {
    if (id >> INDEX_BITS == 0 || index_of(id) >= MAX_OBJECTS)
        return NULL;
    struct object *object = &machine->state->objects[index_of(id)];
    return id_of(object->state, index_of(id)) == id ? object : NULL;
}

static struct holder *take_place(struct machine *machine, uint64_t id, struct object *object, uint64_t who) {
    for (int at = 1; at < MAX_HOLDERS; at++) {
        struct holder *holder = &object->holders[at];
        if (ticket_is_open(machine, id, holder))
            continue;
        uint64_t old = holder->id;
        if (old && (old & TICKET || process_listed(machine, old) || dead_importers_pin(machine, object)))
            continue;
        if (atomic_compare_exchange_strong(&holder->id, &old, who)) {
            holder->imported = 0;
            RAISE_TO(&object->holders_seen, at + 1);
            return holder;
        }
    }
    say("shared memory can have at most %d importers and exported descriptors", MAX_HOLDERS - 1);
    return NULL;
}

struct holder *object_hold(struct machine *machine, uint64_t id, uint64_t who) {
    struct object *object = object_find(machine, id);
    struct holder *holder = object ? take_place(machine, id, object, who) : NULL;
    if (!holder)
        return NULL;
    for (uint64_t state = object->state; id_of(state, index_of(id)) == id;)
        if (atomic_compare_exchange_weak(&object->state, &state, id_of(state, index_of(state + 1))))
            return holder;
    atomic_compare_exchange_strong(&holder->id, &who, 0);
    return NULL;
}

void object_let_go(struct machine *machine, uint64_t id, struct holder *holder) {
    if (!object_find(machine, id))
        return;
    holder->id = 0;
    sweep(machine, index_of(id));
}

int object_export(struct machine *machine, uint64_t id, const void *note, size_t size) {
    uint64_t name = machine_serial(machine) | TICKET;
    char path[PATH_MAX];
    ticket_path(machine, path, id, name);
    int file = open_for_all(path);
    if (file < 0)
        return -1;
    struct ticket ticket = {.object = id};
    memcpy(ticket.magic, MAGIC, sizeof MAGIC);
    struct iovec parts[] = {{&ticket, sizeof ticket}, {(void *)note, size}};
    if (writev(file, parts, 2) != (ssize_t)(sizeof ticket + size) || flock(file, LOCK_EX | LOCK_NB) != 0 ||
        !object_hold(machine, id, name)) {
        close(file);
        unlink(path);
        return -1;
    }
    if (!machine_switch(machine, SWITCH_EXPORTED_FD_CLOEXEC))
        fcntl(file, F_SETFD, 0);
    return file;
}

uint64_t object_of_descriptor(struct machine *machine, int descriptor, enum object_kind kind, void *note,
                              size_t size) {
    struct ticket ticket;
    struct iovec parts[] = {{&ticket, sizeof ticket}, {note, size}};
    if (preadv(descriptor, parts, 2, 0) != (ssize_t)(sizeof ticket + size) ||
        memcmp(ticket.magic, MAGIC, sizeof MAGIC) != 0)
        return 0;
    struct object *object = object_find(machine, ticket.object);
    return object && object->kind == (int)kind ? ticket.object : 0;
}
