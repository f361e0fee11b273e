#include "core/chore.h"

#include <pthread.h>
#include <stdatomic.h>

#include "link/clock.h"
#include "link/thread.h"
#include "park/gate.h"

enum { EXIT_PATIENCE_MS = 2000 };

/* A state is `epoch` plus one of these. A fork moves the epoch, which makes every chore idle. */
enum { RUNNING = 1, WANTED = 2, EPOCH_STEP = 4 };
static unsigned epoch;
static _Atomic unsigned steps_underway;
static _Atomic bool stopped;

static bool take_step(struct chore *chore) {
    while (!gate_enter_own()) {
        enum gate_state state = gate_state();
        if (state != GATE_OPEN && state != GATE_CLOSING && chore->excuse) {
            chore->excuse();
            return false;
        }
        if (state != GATE_OPEN)
            gate_await_change(state, UINT64_MAX);
    }
    unsigned weight = !chore->may_hang;
    steps_underway += weight;
    bool again = !stopped && chore->step();
    steps_underway -= weight;
    gate_leave_own();
    return again;
}

static void *work(void *argument) {
    struct chore *chore = argument;
    pthread_setname_np(pthread_self(), "gpuquota-chore");
    for (;;) {
        clock_sleep(chore->delay_ms);
        unsigned running = epoch + RUNNING;
        chore->state = running;
        if (!take_step(chore) && atomic_compare_exchange_strong(&chore->state, &running, epoch))
            return NULL;
    }
}

void chore_start(struct chore *chore) {
    if (chore->state == epoch + WANTED || stopped)
        return;
    unsigned before = atomic_exchange(&chore->state, epoch + WANTED);
    if (before != epoch + WANTED && before != epoch + RUNNING && !thread_start(work, chore))
        chore->state = epoch;
}

void chores_stop(void) {
    stopped = true;
    for (uint64_t end_ms = clock_ms() + EXIT_PATIENCE_MS; steps_underway && clock_ms() < end_ms;)
        clock_sleep(1);
}

bool chores_stopped(void) {
    return stopped;
}

void chores_forget(void) {
    epoch += EPOCH_STEP;
    steps_underway = 0;
}
