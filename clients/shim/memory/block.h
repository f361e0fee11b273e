/* Blocks: memory that belongs to a context and is freed by cuMemFree, on either backing. */
#pragma once
#include "memory/backing.h"

/* Charges for a direct block in the current context, has `make` allocate it (perhaps twice), and records
 * it, so that cuMemFree or the context's end refunds it. `unseen` is for managed memory. */
CUresult block_make(uint64_t bytes, bool unseen, block_maker *make, void *argument, CUdeviceptr *address);

/* Whether the address is in a slab, in a page where a direct block starts, or in spilled memory. */
bool block_owns(CUdeviceptr address);

/* cuMemFree, if block_owns(address). It never hands a pooled address to the driver. */
bool block_free(CUdeviceptr address, CUresult *result);
