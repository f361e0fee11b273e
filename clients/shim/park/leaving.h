#pragma once
#include <stdbool.h>

/* Whether the process is on its way out: in exit(), or in the end of its Python. Not for the shim's threads.
 */
bool leaving_has_begun(void);

/* Its exit handlers have run, and its objects are being destroyed. */
bool python_is_finalizing(void);
