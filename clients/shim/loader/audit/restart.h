/* Room for thread-local storage.
 *
 * With any audit module, glibc lays out a thread's storage before it has loaded the program's libraries,
 * so theirs must fit a spare area of under 2 KiB. jemalloc's does not, and the program would fail to start.
 * The area's size is a tunable that is read only at exec. Setting it for every program would shrink every
 * small thread stack, so only a program that needs it is executed again, before any of its code has run. */
#pragma once

#include <stddef.h>

void restart_prepare(char **arguments, char **environment);

/* Does not return if the libraries so far need more than there is. */
void restart_if_short(size_t needed_bytes);

/* Executes the program again, with `option` as its first. Returns only if it cannot. */
void restart_with_option(const char *option);

/* The path that the program, or the script that it runs, was started by. */
const char *restart_started_path(void);

/* Has a shell run `script` with that path and the arguments. Returns only if it cannot. */
void restart_through(const char *script);
