#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Whether `path` is a shared library for this machine. If so, `soname` gets its SONAME, cut short to fit,
 * or is empty where it has none. */
bool read_soname(const char *path, char *soname, size_t capacity);
