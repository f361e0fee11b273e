/* Waiting for what the process has queued on its GPUs. */
#pragma once
#include "core/context.h"

/* Waits for every context but `done`, which may be NULL. False if a capture is underway, which no such wait
 * may meet. A context's own failure is left for the program's next call there to find. */
bool work_wait_elsewhere(const struct context *done);
