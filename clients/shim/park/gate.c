#include "park/gate.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/spin.h"
#include "park/slots.h"
#include "park/stubs.h"

enum { STRIPES = 16, TICK_MS = 100 /* how often a waiting thread looks for Ctrl-C */ };

static _Atomic uint32_t state, news; /* futexes */
static _Atomic unsigned own_holds, waiters, trap_needs;
static _Atomic bool called = true;
static _Atomic uint8_t trappings[STUB_COUNT];

/* Each hooked call holds the gate, so threads count on cache lines of their own. */
static struct {
    _Alignas(64) _Atomic unsigned holds;
} stripes[STRIPES];

static _Thread_local struct {
    unsigned depth;
    bool is_own;
    _Atomic unsigned *holds;
} thread;

static void futex_wake(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void futex_wait(_Atomic uint32_t *word, uint32_t seen, uint64_t ms) {
    int saved_errno = errno;
    struct timespec timeout = clock_timespec(ms);
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, ms == UINT64_MAX ? NULL : &timeout, NULL, 0);
    errno = saved_errno;
}

void gate_announce(void) {
    news++;
    futex_wake(&news);
}

uint32_t gate_news(void) {
    return news;
}

void gate_await_news(uint32_t seen, uint64_t ms) {
    futex_wait(&news, seen, ms);
}

enum gate_state gate_state(void) {
    return state;
}

void gate_await_change(enum gate_state seen, uint64_t ms) {
    futex_wait(&state, seen, ms);
}

/* Holding */

static bool hold(_Atomic unsigned *holds) {
    if (!thread.depth) {
        ++*holds;
        if (state != GATE_OPEN) {
            --*holds;
            return false;
        }
    }
    thread.depth++;
    return true;
}

bool gate_enter(void) {
    static _Atomic unsigned threads;
    if (!thread.holds)
        thread.holds = &stripes[threads++ % STRIPES].holds;
    return hold(thread.holds);
}

void gate_leave(void) {
    if (--thread.depth == 0)
        --*thread.holds;
}

bool gate_is_held_here(void) {
    return thread.depth;
}

bool gate_enter_own(void) {
    thread.is_own = true;
    return hold(&own_holds);
}

void gate_leave_own(void) {
    if (--thread.depth == 0)
        own_holds--;
    if (slots_count())
        gate_announce(); /* it may have given back what kept the process from being parked */
}

void gate_exempt_thread(void) {
    thread.depth = 1;
}

bool gate_has_callers(void) {
    for (unsigned stripe = 0; stripe < STRIPES; stripe++)
        if (stripes[stripe].holds)
            return true;
    return false;
}

/* Slots */

void gate_set_trapping(unsigned index, enum trapping trapping) {
    trappings[index] = trapping;
    slot_set(index, trapping == TRAP_ALWAYS);
}

static void trap_from(enum trapping least) {
    for (unsigned index = 0; index < slots_count(); index++)
        if (trappings[index] >= least)
            slot_set(index, true);
    atomic_thread_fence(memory_order_seq_cst);
}

/* A slot is freed before the call is noted, and armed after the note is wiped. So no slot is ever free while
 * the gate seems not to have been called. */
void gate_note_call(unsigned index) {
    if (trappings[index] != TRAP_ALWAYS && !trap_needs) {
        slot_set(index, false);
        atomic_thread_fence(memory_order_seq_cst);
        if (trap_needs || trappings[index] == TRAP_ALWAYS)
            slot_set(index, true);
    }
    if (trappings[index] >= TRAP_IF_ARMED && !called && !atomic_exchange(&called, true))
        gate_announce();
}

void gate_count_trap_need(int delta) {
    trap_needs += (unsigned)delta;
    if (delta > 0) /* the gate may have opened since the caller looked */
        trap_from(TRAP_UNLESS_OPEN);
}

void gate_arm(void) {
    called = false;
    trap_from(TRAP_IF_ARMED);
}

bool gate_was_called(void) {
    return called;
}

/* Closing */

void gate_set(enum gate_state next) {
    state = next;
    futex_wake(&state);
}

bool gate_close(uint64_t patience_ms) {
    gate_set(GATE_CLOSING);
    trap_from(TRAP_UNLESS_OPEN);
    uint64_t end_ms = clock_ms() + patience_ms;
    for (unsigned round = 0; own_holds || gate_has_callers(); round++) {
        if (clock_ms() >= end_ms)
            return false;
        spin_pause(round);
    }
    trap_from(TRAP_UNLESS_OPEN); /* one of them may have freed a slot */
    return true;
}

bool gate_wait(struct interrupt_watch *watch, enum gate_state seen) {
    bool is_new = !watch->begun, goes_on = !interrupt_came(watch);
    if (is_new) {
        waiters++;
        gate_announce();
    }
    if (goes_on)
        gate_await_change(seen, TICK_MS);
    return goes_on;
}

void gate_end_wait(struct interrupt_watch *watch) {
    if (watch->begun) {
        waiters--;
        gate_announce();
    }
    interrupt_unwatch(watch);
}

bool gate_step_aside(void) {
    if (thread.depth != 1 || thread.is_own)
        return false;
    gate_leave();
    return true;
}

bool gate_come_back(bool waits) {
    struct interrupt_watch watch = {0};
    while (!gate_enter() && waits) {
        enum gate_state seen = state;
        if (seen == GATE_BROKEN || (seen != GATE_OPEN && !gate_wait(&watch, seen)))
            break;
    }
    gate_end_wait(&watch);
    return thread.depth;
}

bool gate_has_waiters(void) {
    return waiters;
}

/* The child has the driver's locks as they were, and no thread that would give them up. */
void gate_forget(void) {
    if (state != GATE_OPEN) {
        state = GATE_INHERITED;
        trap_from(TRAP_UNLESS_OPEN);
    }
    waiters = 0;
}
