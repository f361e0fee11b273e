#include "hooks/graph_needs.h"

#include <stdlib.h>

#include "hooks/common.h"
#include "hooks/ranges.h"
#include "loader/driver.h"
#include "memory/backing.h"

DRIVER_FUNCTION(cuGraphChildGraphNodeGetGraph);
DRIVER_FUNCTION(cuGraphGetNodes);
DRIVER_FUNCTION(cuGraphMemAllocNodeGetParams);
DRIVER_FUNCTION(cuGraphMemFreeNodeGetParams);
DRIVER_FUNCTION(cuGraphNodeGetType);

_Static_assert(WIRE_MAX_GPUS <= 64, "a GPU is a bit of graph_needs.devices");

struct allocation {
    struct range address;
    CUdevice device;
    uint64_t bytes;
};

/* Plays the nodes in the order that the driver lists them, which in practice is the order of their making. */
struct walk {
    struct graph_needs *needs;
    struct ranges live;
    uint64_t live_bytes[WIRE_MAX_GPUS];
    uint64_t largest_bytes[WIRE_MAX_GPUS];
};

static void raise_to(uint64_t *figure, uint64_t bytes) {
    *figure = bytes > *figure ? bytes : *figure;
}

static CUresult visit_allocation(struct walk *walk, CUgraphNode node) {
    CUDA_MEM_ALLOC_NODE_PARAMS params;
    CUresult result = REAL(cuGraphMemAllocNodeGetParams)(node, &params);
    CUdevice device = result ? NO_DEVICE : device_of_location(&params.poolProps.location);
    if (device < 0 || device >= MAX_DEVICES)
        return result;
    struct allocation *allocation = malloc(sizeof *allocation);
    if (!allocation)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *allocation = (struct allocation){{params.dptr, 1}, device, params.bytesize};
    if (ranges_add(&walk->live, &allocation->address))
        walk->live_bytes[device] += params.bytesize;
    else
        free(allocation);

    struct graph_need *need = &walk->needs->on[device];
    walk->needs->devices |= UINT64_C(1) << device;
    need->most_bytes = size_plus(need->most_bytes, round_up(params.bytesize, PAGE_BYTES));
    raise_to(&need->least_bytes, walk->live_bytes[device]);
    raise_to(&walk->largest_bytes[device], params.bytesize);
    return CUDA_SUCCESS;
}

static void end_allocation(struct walk *walk, struct allocation *allocation) {
    walk->live_bytes[allocation->device] -= allocation->bytes;
    ranges_remove(&walk->live, &allocation->address);
    free(allocation);
}

static CUresult visit_free(struct walk *walk, CUgraphNode node) {
    CUdeviceptr address;
    CUresult result = REAL(cuGraphMemFreeNodeGetParams)(node, &address);
    if (result != CUDA_SUCCESS)
        return result;
    struct allocation *allocation = ranges_at(&walk->live, address);
    walk->needs->frees = true;
    if (allocation)
        end_allocation(walk, allocation);
    else
        walk->needs->inherits = true;
    return CUDA_SUCCESS;
}

static CUresult visit_graph(struct walk *walk, CUgraph graph);

static CUresult visit_node(struct walk *walk, CUgraphNode node) {
    CUgraphNodeType type;
    CUgraph child;
    CUresult result = REAL(cuGraphNodeGetType)(node, &type);
    if (result != CUDA_SUCCESS)
        return result;
    switch (type) {
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        return visit_allocation(walk, node);
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
        return visit_free(walk, node);
    case CU_GRAPH_NODE_TYPE_GRAPH:
        result = REAL(cuGraphChildGraphNodeGetGraph)(node, &child);
        return result ? result : visit_graph(walk, child);
    default:
        return CUDA_SUCCESS;
    }
}

static CUresult visit_graph(struct walk *walk, CUgraph graph) {
    size_t count = 0;
    CUresult result = REAL(cuGraphGetNodes)(graph, NULL, &count);
    if (result != CUDA_SUCCESS || count == 0)
        return result;
    CUgraphNode *nodes = calloc(count, sizeof *nodes);
    result = nodes ? REAL(cuGraphGetNodes)(graph, nodes, &count) : CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t index = 0; result == CUDA_SUCCESS && index < count; index++)
        result = visit_node(walk, nodes[index]);
    free(nodes);
    return result;
}

CUresult graph_needs_of(CUgraph graph, struct graph_needs *needs) {
    *needs = (struct graph_needs){0};
    if (!DRIVER_HAS(cuGraphMemAllocNodeGetParams))
        return CUDA_SUCCESS;
    struct walk walk = {.needs = needs};
    CUresult result = visit_graph(&walk, graph);
    for (struct allocation *allocation; (allocation = ranges_first(&walk.live, 0, UINT64_MAX));)
        end_allocation(&walk, allocation);
    /* A free with no allocation before it may also mean that the nodes are listed in another order. */
    for (CUdevice device = 0; needs->inherits && device < MAX_DEVICES; device++)
        needs->on[device].least_bytes = walk.largest_bytes[device];
    return result;
}
