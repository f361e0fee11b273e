/* Tells the broker how the process stands, and watches for idleness, hangs and calls that sleep in the
 * driver. */
#pragma once
#include "park/state.h"

/* Both need the lock. */

/* Starts the thread, unless it runs. */
bool watch_start(void);

/* The first report on a connection. */
void watch_introduce(struct session *session);
