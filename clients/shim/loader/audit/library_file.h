#pragma once

#include <stdbool.h>
#include <stddef.h>

struct library_file {
    char soname[32];  /* cut short to fit; empty where it has none */
    size_t bytes;     /* of its segments in memory */
    size_t tls_bytes; /* its thread-local storage, with the most that alignment can add */
};

/* False unless `path` is a shared library for this machine. */
bool read_library_file(const char *path, struct library_file *library);
