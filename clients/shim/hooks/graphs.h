#pragma once
#include <stdbool.h>

/* Whether any executable graph has memory nodes. Without one, a launch goes straight to the driver. */
bool graphs_have_memory(void);
