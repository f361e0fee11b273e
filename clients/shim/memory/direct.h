/* The `direct` backing: the driver allocates, and the shim keeps count. */
#pragma once
#include "memory/backing.h"

CUresult direct_make(struct context *context, uint64_t bytes, bool unseen, block_maker *make, void *argument,
                     CUdeviceptr *address);

bool direct_owns(CUdeviceptr address);

/* Frees with `release`, if direct_owns(address). */
bool direct_free(CUdeviceptr address, CUresult (*release)(CUdeviceptr), CUresult *result);
