/* In a process that may be parked, programs are given a stub for each of the driver's functions. Any other
 * process has no slots, and all here does nothing. */
#pragma once
#include <stdbool.h>

struct slot {
    const char *name;
    void *target; /* the hook if there is one, else the driver's function */
};

/* Gives each function a slot, and makes look-ups and links find the stubs. Once, as the shim is attached. */
void slots_install(const void *inside_driver);

unsigned slots_count(void);
const struct slot *slot_at(unsigned index);

/* Sends the slot's calls to `stubs_handler`, or straight to its target. */
void slot_set(unsigned index, bool traps);

/* What a resolver is to hand out in place of `function`, and the reverse. */
void *slots_stub_for(void *function);
const void *slots_target_of(const void *function);

/* Why some call may not go through a slot, as a clause, or NULL. */
const char *slots_gap(void);
void slots_note_gap(const char *clause);
