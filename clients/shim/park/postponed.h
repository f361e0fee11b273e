/* What a parked process gives up on its way out. It is done only if an exit handler wakes it after all. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* For a call of at most three arguments. False if there is no memory to note it. */
bool postponed_add(void *function, const uint64_t *arguments);

/* With the gate held: makes those calls, in their order. Returns whether there were any. */
bool postponed_run(void);
