/* Finds a call that passed the slots by, and so sleeps in the locked driver. One thread at a time. */
#pragma once
#include <stdbool.h>

/* Whether /proc shows the process its own threads. It does not if the process is not dumpable. */
bool sleepers_can_be_seen(void);

/* Just before the driver is locked. Whoever seems to sleep there already is not waiting for the lock. */
void sleepers_take_stock(void);

bool sleepers_exist(void);
