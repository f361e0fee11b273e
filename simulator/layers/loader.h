/* A thin loader: it has the library's SONAME and exports, and forwards each call to the inner library of
 * the same name, one folder up. */
#pragma once

#include "card/state.h"

/* What `name` is in the inner library, which this opens if need be. A loader without one ends the process. */
void *inner_function(const char *name);

/* For an inner function's address: the loader's export of the same name, or a second stub with no name. */
void *exported_stub(void *function);
void *unnamed_stub(void *function);

/* Defines a function that works before the library is initialised, and so opens the inner one. */
#define OPENING(type, name, ...)                                                                             \
    type own_##name(__VA_ARGS__) __asm__(#name) __attribute__((visibility("default")));                      \
    type own_##name(__VA_ARGS__)
#define INNER(name) ((__typeof__(&own_##name))inner_function(#name))

/* What every other function answers until then. */
extern const int not_initialised;
