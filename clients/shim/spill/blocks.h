/* cuMemAlloc blocks that have spilled. */
#pragma once
#include "memory/arena.h"

typedef CUresult block_allocator(struct context *context, uint64_t bytes, CUdeviceptr *address);

/* cuMemAlloc for a job that may spill: `on_gpu` first, and the other places if that has no room. */
CUresult spill_allocate(struct context *context, uint64_t bytes, block_allocator *on_gpu,
                        CUdeviceptr *address);

/* Whether the address is in spilled memory. Takes no lock in a process that has never spilled. */
bool spill_owns(CUdeviceptr address);

/* cuMemFree, if spill_owns(address). Waits for the process's work, as cuMemFree does. */
bool spill_free(CUdeviceptr address, CUresult *result);

/* The live block that holds the address. */
bool spill_find(CUdeviceptr address, struct block *block);
