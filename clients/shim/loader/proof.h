/* Checks that each way to the driver's allocators leads to the shim.
 *
 * The first failure is said on stderr, and stands: from then on every check is false, and the process must
 * get no GPU. The checks call the dynamic linker, so the caller holds no lock. */
#pragma once

#include <stdbool.h>

/* dlsym on the driver, and a link by name. It calls nothing in the driver, so it can come before cuInit. */
bool proof_of_symbols(void);

/* Those, and both resolvers, as dlsym gives them and as they give each other. */
bool proof_of_every_way(void);

/* Whether a resolver may hand out `function`: not if that is an allocator with no hook. */
bool proof_allows(const char *name, int version, const void *function);

/* Records a failure that was found elsewhere. Returns false. */
bool proof_fails(const char *format, ...) __attribute__((format(printf, 1, 2)));
