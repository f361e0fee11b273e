/* A lock for a few instructions, never held across a driver call. It costs half of what a mutex does. */
#pragma once
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "link/clock.h"

typedef _Atomic bool spin_t;

/* One round of waiting for another thread, which may have lost its core. */
static inline void spin_pause(unsigned round) {
    if (round > 400)
        clock_sleep(1);
    else if (round > 200)
        sched_yield();
}

static inline bool spin_try(spin_t *lock) {
    return !atomic_exchange_explicit(lock, true, memory_order_acquire);
}

/* A microsecond or two away from the lock. Its holder then keeps what it guards in its own cache for many
 * calls, where taking turns would move that between cores on each. */
static inline void spin_stand_back(void) {
    for (int turn = 0; turn < 64; turn++) {
#ifdef __x86_64__
        __builtin_ia32_pause();
#else
        atomic_thread_fence(memory_order_seq_cst);
#endif
    }
}

__attribute__((cold, noinline, unused)) static void spin_wait(spin_t *lock) {
    unsigned round = 0;
    do {
        spin_stand_back();
        spin_pause(round += 16);
    } while (atomic_load_explicit(lock, memory_order_relaxed) || !spin_try(lock));
}

static inline void spin_lock(spin_t *lock) {
    if (!spin_try(lock))
        spin_wait(lock);
}

static inline void spin_unlock(spin_t *lock) {
    atomic_store_explicit(lock, false, memory_order_release);
}
