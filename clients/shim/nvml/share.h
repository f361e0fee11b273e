/* A job's share of one card, in NVML's terms. */
#pragma once
#include <stdint.h>

#include "loader/driver.h"
#include "wire.h"

struct share {
    uint64_t total_bytes, free_bytes; /* as cuMemGetInfo has them */
    uint64_t used_bytes;              /* by the job's processes. The rest is out of its reach just now */
    struct wire_page *page;
    uint64_t number; /* in the page */
    bool has_pids;
};

struct process {
    unsigned pid;
    uint64_t used_bytes;
};

/* False where NVML's own answer stands. */
bool share_of(nvmlDevice_t device, struct share *share);

/* The same for a question about processes, which a broker of the first release cannot answer. */
bool share_with_pids(nvmlDevice_t device, struct share *share);

bool share_has_process(const struct share *share, unsigned pid);

/* Those that hold memory, which adds up to `used_bytes`. The caller frees the list. NULL with no memory. */
struct process *share_processes(const struct share *share, unsigned *count);
