/* Who may call the driver. Whoever does so from the shim's code holds the gate, which then cannot shut.
 *
 * The gate also tells idleness. Once it is armed, the first call through each slot comes to the trap, is
 * noted, and frees that slot again. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "link/interrupt.h"

enum gate_state {
    GATE_OPEN,
    GATE_CLOSING,   /* calls wait, and the GPU may still be working */
    GATE_SHUT,      /* the driver is locked, and all work is done */
    GATE_BROKEN,    /* for good: calls fail */
    GATE_INHERITED, /* in a child that was forked while it was not open */
};

/* When a slot's calls come to the trap. */
enum trapping { TRAP_NEVER, TRAP_UNLESS_OPEN, TRAP_IF_ARMED, TRAP_ALWAYS };
void gate_set_trapping(unsigned index, enum trapping trapping);

enum gate_state gate_state(void);

/* For the program's calls. False, with nothing to undo, unless the gate is open or the thread holds it. */
bool gate_enter(void);
void gate_leave(void);
bool gate_is_held_here(void);

/* Lets go in the middle of a call of the program's, for a long wait. False if that cannot be done. */
bool gate_step_aside(void);

/* Takes it again, waiting as a new call would if `waits`. After false the call must not touch the driver. */
bool gate_come_back(bool waits);

/* For the shim's own threads, whose calls are not the job's activity. */
bool gate_enter_own(void);
void gate_leave_own(void);

/* For the one thread that locks the driver: its calls always pass. */
void gate_exempt_thread(void);

/* With the gate held: notes the program's activity, and frees the slot if it may be freed. */
void gate_note_call(unsigned index);

/* While this count is above 0, no slot that can trap is freed. */
void gate_count_trap_need(int delta);

void gate_arm(void);
bool gate_was_called(void); /* since it was armed */
bool gate_has_callers(void);

/* Stops new calls, and waits for those who hold the gate. Whatever the result, gate_set must follow. */
bool gate_close(uint64_t patience_ms);
void gate_set(enum gate_state state);

/* Sleeps while the state is `seen`, for at most that long. UINT64_MAX is for ever. */
void gate_await_change(enum gate_state seen, uint64_t ms);

/* One round of a call's wait for it to open. False after Ctrl-C. `watch` starts zeroed. */
bool gate_wait(struct interrupt_watch *watch, enum gate_state seen);
void gate_end_wait(struct interrupt_watch *watch);
bool gate_has_waiters(void);

/* News is whatever the thread that reports to the broker should look at. */
void gate_announce(void);
uint32_t gate_news(void);
void gate_await_news(uint32_t seen, uint64_t ms);

void gate_forget(void);
