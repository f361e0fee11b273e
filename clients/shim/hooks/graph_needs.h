/* What a graph's allocation nodes will take when it runs. */
#pragma once
#include "core/gpu.h"

/* The driver reuses memory between nodes as it sees fit, so only bounds are known beforehand. */
struct graph_need {
    uint64_t least_bytes; /* the most that is live at once */
    uint64_t most_bytes;  /* with no reuse */
};

struct graph_needs {
    uint64_t devices; /* a bit for each GPU that it allocates on */
    bool frees;       /* it has a free node */
    bool inherits;    /* it frees memory of another graph's, which it may then reuse */
    struct graph_need on[WIRE_MAX_GPUS];
};

CUresult graph_needs_of(CUgraph graph, struct graph_needs *needs);
