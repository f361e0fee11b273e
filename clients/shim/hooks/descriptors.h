/* Exported descriptors. Each keeps its memory on the card until it is closed, and close() is not hooked.
 * The caller does the locking. */
#pragma once
#include <stdbool.h>

struct descriptor;

/* Starts to watch a descriptor that the driver has just given to the program. */
void descriptors_watch(struct descriptor **list, int fd);

/* Drops those that the program has closed, and tells whether any is left. */
bool descriptors_open(struct descriptor **list);
