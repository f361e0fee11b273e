/* The `pool` backing: blocks inside slabs that the broker owns. */
#pragma once
#include "memory/arena.h"

/* False if the block is to go direct, whatever the reason. */
bool pool_allocate(struct context *context, uint64_t bytes, CUdeviceptr *address);

/* For an address on `page`. Waits for the context's work, as cuMemFree does. */
CUresult pool_free(struct page *page, CUdeviceptr address);

/* The live block that holds an address on `page`. */
bool pool_find(struct page *page, CUdeviceptr address, struct block *block);
