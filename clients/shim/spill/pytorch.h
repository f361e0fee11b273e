/* PyTorch's allocator answers out-of-memory by dropping its cache and trying again, so it is refused once
 * before anything spills or waits. Other callers may never try again, and that goes for cuBLAS and the like
 * in the same process too. So the caller is told by its stack. All of this is about the calling thread. */
#pragma once
#include "core/gpu.h"

/* For memory that does not fit the GPU. True if the caller is to be refused, and will be back. */
bool pytorch_will_retry(void);

/* As account_await, but a caller that will be back is refused first. */
bool pytorch_await(struct gpu *gpu);

/* In a process that may be parked: whether it waits there, with its cache dropped and its lock held. */
bool pytorch_is_waiting(void);
bool pytorch_is_retrying(void);

/* With expandable segments one tensor takes many cuMemCreate pages, which are then mapped together. */
void pytorch_has_page(uint64_t bytes);

/* False if one more page would complete a tensor too large for its segment, which crashes PyTorch. */
bool pytorch_has_addresses(struct gpu *gpu, uint64_t bytes);

/* The allocation has succeeded, or has failed for good. */
void pytorch_is_done(void);
