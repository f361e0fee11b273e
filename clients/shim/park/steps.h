/* The driver's side of a park and a wake. Its thread follows `park.stage`. */
#pragma once
#include <stdbool.h>

/* Counts what the driver lacks among the obstacles. */
void steps_check_driver(void);

/* With the lock: starts the thread, unless it runs. */
bool steps_start(void);
