#pragma once

#include <link.h>
#include <stdbool.h>

/* Whether a loaded object defines `name` itself. False for one that has no GNU hash table. */
bool object_exports(const struct link_map *object, const char *name);
