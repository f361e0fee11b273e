/* How much thread-local storage the program's libraries need at a fixed place in each thread.
 *
 * Most libraries, NVIDIA's runtime among them, look theirs up at each use, and the linker allocates it when
 * it is first wanted. Only that which some code reaches by a fixed offset must fit the spare area. */
#pragma once

#include <link.h>

/* What start-up may take beyond the tunable. The rest stays for dlopen, as it does with no module. */
#define STORAGE_ALLOWANCE_BYTES 512

/* Notes a library that the program starts with, and its storage. Returns the need of all so far, which may
 * be overstated while it is within the allowance. */
size_t storage_needed(const struct link_map *library, size_t tls_bytes);
