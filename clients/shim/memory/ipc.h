#pragma once
#include "memory/arena.h"

/* The block of a sibling's that this process has opened, and that holds the address. */
bool ipc_find(CUdeviceptr address, struct block *block);
