/* The job's variables. The broker parses them; the shim only passes them on. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "wire.h"

/* The text of a HELLO. */
struct hello {
    size_t length;
    char text[WIRE_MAX_TEXT_BYTES];
};

/* The value of GPUQUOTA_<name> in `environment`, or NULL. */
const char *settings_find(char *const *environment, const char *name);

/* The process's environment, or if the job's identity has been wiped from it, the one it was loaded with. */
char *const *settings_environment(void);

/* How many Kubernetes claims have given its container a variable. */
unsigned settings_claim_count(char *const *environment);

/* Starts a HELLO with the variables in `environment`. */
void hello_start(struct hello *hello, char *const *environment);

/* Adds an entry. A value is cut at a length that no valid one has, so it stays invalid. */
void hello_add(struct hello *hello, const char *key, const char *value);

/* GPUQUOTA_WAIT in milliseconds, for the one wait that no broker is there to time. WIRE_FOREVER for NULL,
 * and 0 for what is no duration. */
uint64_t settings_wait_ms(const char *text);

/* Whether the process is one rank of several that a launcher started. */
bool settings_ranked(char *const *environment);

/* A copy of the entries that `keep` accepts, with room for one more, in one allocation. Or NULL. */
char **environment_copy(char *const *environment, bool (*keep)(const char *entry));
