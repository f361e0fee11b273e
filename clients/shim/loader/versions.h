/* Which exported function a resolver means by a name, a version and flags. */
#pragma once

#include <cuda.h>

#define SYMBOL_BYTES 96

/* The newest release whose functions are known here. A later one may give a name a new version. */
#define VERSIONS_KNOWN 13050

/* Right for every function that has a hook in some version. For any other it names no hook. */
void versions_symbol(char symbol[SYMBOL_BYTES], const char *name, int version, cuuint64_t flags);
