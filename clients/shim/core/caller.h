/* Tells from the stack whether a call comes from PyTorch's caching allocator, which is in libc10_cuda.
 * Both are false while the program has the cache turned off. */
#pragma once
#include <stdbool.h>

/* The allocator asks for itself: only the CUDA runtime is between it and the shim. */
bool caller_is_pytorchs_cache(void);

/* Also where it asks through someone else's code, such as the allocator of a torch.cuda.MemPool. */
bool caller_is_under_pytorchs_cache(void);

bool pytorch_is_loaded(void);
