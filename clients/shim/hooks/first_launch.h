/* A kernel's first launch may load it and grow the context's stack. Launches are not hooked, so ballast
 * cannot give way to one. In a job with ballast both are done earlier, when the kernel is looked up. */
#pragma once
#include <cuda.h>
#include <stdbool.h>

/* Whether the current context is on a GPU where the job has ballast. */
bool first_launch_needs_help(void);

/* If so, grows the stack to what the function needs, unless that would take the job past its request. */
void first_launch_grow_stack(CUfunction function);
