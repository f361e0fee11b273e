/* Background work. The service thread only moves messages, so that nothing can keep a reply from its
 * caller. Whatever may block is a chore, and has a thread for as long as there is something to do. */
#pragma once
#include <stdbool.h>

struct chore {
    bool (*step)(void); /* true asks for another step */
    void (*excuse)(void); /* takes the step's place while the process is parked. With none, the step waits */
    unsigned delay_ms;  /* before each step */
    bool may_hang;      /* the process's exit does not wait for a step to end */
    _Atomic unsigned state;
};

/* Sees to it that a step begins after this call. Costs one load if that is arranged already. */
void chore_start(struct chore *chore);

/* At exit, before the driver takes itself apart: lets steps end, and begins no more. */
void chores_stop(void);
bool chores_stopped(void);
void chores_forget(void);
