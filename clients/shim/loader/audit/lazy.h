/* Calls between libraries on a glibc before 2.35.
 *
 * With any audit module, such a glibc binds every object lazily and sends each call, for ever, through its
 * profiler. That is 30 times slower, and on AArch64 loses the register in which a large result is returned
 * (glibc's bug 26643). LD_BIND_NOW would avoid it, but stops every program that has a library with a function
 * that is missing and never called. So each object is made to bind as it would with no module. */
#pragma once

#include <link.h>

/* Without this the others do nothing. */
void lazy_begin(void);

/* For an object that is mapped and not yet relocated. One that is laid out unusually is left as it is. */
void lazy_bind_as_usual(struct link_map *object);

/* The objects so far will be relocated before another is loaded. */
void lazy_end_batch(void);
