/* Descriptors that pin a slab on the card for as long as any copy is open: the one that the broker sends,
 * and the duplicates that a driver may keep of it while the pool is imported. No child may inherit one.
 * gpuquota/pins.py does the same for the Python buffers and the self-test. */
#pragma once
#include <stdbool.h>

/* Before a slab is asked for, since a fork may come at any moment after that. */
void pins_expect(void);

/* Before an import. A broker of an earlier release has not marked it. */
bool pins_mark(int fd);

/* After an import: has exec close them all. False if they cannot be found. */
bool pins_close_on_exec(void);

/* Whether another slab would still leave the program most of its descriptors. */
bool pins_have_room(void);
