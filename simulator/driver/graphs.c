/* Building graphs and asking about them. */
#include "graphs.h"

#define CHECK_GRAPH(graph) REQUIRE(handle_is(graph, HANDLE_GRAPH))
#define CHECK_NODE(node, kind) REQUIRE(handle_is(node, HANDLE_NODE) && (node)->parameters.type == (kind))

API(cuGraphCreate)(CUgraph *created, unsigned flags) {
    REQUIRE(created && !flags);
    handle_add(*created = zeroed(sizeof **created), HANDLE_GRAPH);
    (*created)->id = machine_serial(driver.machine);
    return CUDA_SUCCESS;
}

void graph_destroy(CUgraph graph) {
    handle_remove(graph);
    while (graph->node_count) {
        CUgraphNode node = graph->nodes[--graph->node_count];
        handle_remove(node);
        if (node->parameters.type == CU_GRAPH_NODE_TYPE_GRAPH)
            graph_destroy(node->parameters.graph.graph);
        allocation_unreference(node->allocation);
        free(node->dependencies);
        free(node);
    }
    user_objects_drop(graph->objects, graph->object_count);
    free(graph->nodes);
    free(graph);
}

API(cuGraphDestroy)(CUgraph graph) {
    CHECK_GRAPH(graph);
    graph_destroy(graph);
    return CUDA_SUCCESS;
}

bool graph_has_memory_nodes(CUgraph graph) {
    for (size_t at = 0; at < graph->node_count; at++) {
        CUgraphNode node = graph->nodes[at];
        if (node->allocation || (node->parameters.type == CU_GRAPH_NODE_TYPE_GRAPH &&
                                 graph_has_memory_nodes(node->parameters.graph.graph)))
            return true;
    }
    return false;
}

static size_t position_of(CUgraphNode node) {
    size_t at = 0;
    while (node->graph->nodes[at] != node)
        at++;
    return at;
}

API(cuGraphClone)(CUgraph *made, CUgraph original) {
    CHECK_GRAPH(original);
    if (graph_has_memory_nodes(original))
        return CUDA_ERROR_NOT_SUPPORTED;
    TRY(sim_cuGraphCreate(made, 0));
    CUgraph clone = *made;
    for (size_t at = 0; at < original->node_count; at++) {
        CUgraphNodeParams parameters = original->nodes[at]->parameters;
        CUgraphNode node;
        if (parameters.type == CU_GRAPH_NODE_TYPE_GRAPH)
            parameters.graph.ownership = CU_GRAPH_CHILD_GRAPH_OWNERSHIP_CLONE;
        TRY(graph_add(&node, clone, NULL, 0, &parameters));
    }
    for (size_t at = 0; at < original->node_count; at++)
        for (size_t edge = 0; edge < original->nodes[at]->dependency_count; edge++)
            APPEND(clone->nodes[at]->dependencies, clone->nodes[at]->dependency_count,
                   clone->nodes[position_of(original->nodes[at]->dependencies[edge])]);
    for (size_t at = 0; at < original->object_count; at++)
        sim_cuGraphRetainUserObject(clone, original->objects[at], 1, 0);
    return CUDA_SUCCESS;
}

/* Takes what the node will own. */
static CUresult prepare(struct CUgraphNode_st *node, CUgraphNodeParams *given) {
    CUgraphNodeParams *own = &node->parameters;
    switch (given->type) {
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        TRY(allocation_create(&node->allocation, &given->alloc));
        own->alloc.dptr = given->alloc.dptr;
        own->alloc.accessDescs = NULL;
        own->alloc.accessDescCount = 0;
        return CUDA_SUCCESS;
    case CU_GRAPH_NODE_TYPE_MEM_FREE: /* of a graph's allocation, and nothing else */
        return (node->allocation = allocation_at(given->free.dptr)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    case CU_GRAPH_NODE_TYPE_GRAPH:
        CHECK_GRAPH(given->graph.graph);
        REQUIRE(given->graph.graph != node->graph);
        return given->graph.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE
                   ? CUDA_SUCCESS
                   : sim_cuGraphClone(&own->graph.graph, given->graph.graph);
    case CU_GRAPH_NODE_TYPE_HOST:
        return given->host.fn ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    case CU_GRAPH_NODE_TYPE_KERNEL:
    case CU_GRAPH_NODE_TYPE_MEMCPY:
    case CU_GRAPH_NODE_TYPE_MEMSET:
    case CU_GRAPH_NODE_TYPE_EMPTY:
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        return CUDA_SUCCESS;
    default:
        say("graph nodes of type %d are not simulated", given->type);
        return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult graph_add(CUgraphNode *added, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                   CUgraphNodeParams *parameters) {
    CHECK_GRAPH(graph);
    REQUIRE(added && parameters && (dependencies || !count));
    for (size_t at = 0; at < count; at++)
        REQUIRE(handle_is(dependencies[at], HANDLE_NODE) && dependencies[at]->graph == graph);
    struct CUgraphNode_st node = {.graph = graph, .parameters = *parameters};
    TRY(prepare(&node, parameters));
    for (size_t at = 0; at < count; at++)
        APPEND(node.dependencies, node.dependency_count, dependencies[at]);
    handle_add(*added = memcpy(zeroed(sizeof node), &node, sizeof node), HANDLE_NODE);
    APPEND(graph->nodes, graph->node_count, *added);
    return CUDA_SUCCESS;
}

API(cuGraphAddNode)(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                    CUgraphNodeParams *parameters) {
    bool fills = parameters && parameters->type == CU_GRAPH_NODE_TYPE_MEMSET;
    struct region *target = fills ? region_at(parameters->memset.dst) : NULL;
    REQUIRE(!target || target->kind != REGION_POOLED); /* though a captured fill of it works */
    return graph_add(node, graph, dependencies, count, parameters);
}

API_ALIAS(cuGraphAddNode_v3, cuGraphAddNode_v2)
API(cuGraphAddNode_v2)(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
                       UNUSED const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *parameters) {
    return sim_cuGraphAddNode(node, graph, dependencies, count, parameters);
}

/* The older calls, one for each kind of node. */
#define PLACE CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count
#define ADD(kind, ...)                                                                                       \
    sim_cuGraphAddNode(node, graph, dependencies, count,                                                     \
                       &(CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_##kind, __VA_ARGS__})

API(cuGraphAddEmptyNode)(PLACE) {
    return ADD(EMPTY);
}

API(cuGraphAddMemAllocNode)(PLACE, CUDA_MEM_ALLOC_NODE_PARAMS *given) {
    REQUIRE(given);
    TRY(ADD(MEM_ALLOC,
            .alloc = {given->poolProps, given->accessDescs, given->accessDescCount, given->bytesize, 0}));
    given->dptr = (*node)->allocation->start;
    return CUDA_SUCCESS;
}

API(cuGraphAddMemFreeNode)(PLACE, CUdeviceptr address) {
    return ADD(MEM_FREE, .free = {address});
}

API(cuGraphAddMemcpyNode)(PLACE, const CUDA_MEMCPY3D *copy, CUcontext context) {
    REQUIRE(copy);
    return ADD(MEMCPY, .memcpy = {.copyCtx = context, .copyParams = *copy});
}

API(cuGraphAddMemsetNode)(PLACE, const CUDA_MEMSET_NODE_PARAMS *fill, CUcontext context) {
    REQUIRE(fill);
    return ADD(MEMSET, .memset = {fill->dst, fill->pitch, fill->value, fill->elementSize, fill->width,
                                  fill->height, context});
}

API(cuGraphAddHostNode)(PLACE, const CUDA_HOST_NODE_PARAMS *host) {
    REQUIRE(host);
    return ADD(HOST, .host = {.fn = host->fn, .userData = host->userData});
}

API(cuGraphAddKernelNode_v2)(PLACE, const CUDA_KERNEL_NODE_PARAMS *kernel) {
    REQUIRE(kernel);
    return ADD(KERNEL, .kernel.func = kernel->func ?: (CUfunction)kernel->kern);
}

API(cuGraphAddChildGraphNode)(PLACE, CUgraph child) {
    return ADD(GRAPH, .graph.graph = child);
}

API(cuGraphAddEventRecordNode)(PLACE, CUevent event) {
    return ADD(EVENT_RECORD, .eventRecord.event = event);
}

API(cuGraphAddEventWaitNode)(PLACE, CUevent event) {
    return ADD(WAIT_EVENT, .eventWait = {event});
}

API(cuGraphAddDependencies)(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, size_t count) {
    CHECK_GRAPH(graph);
    REQUIRE(!count || (from && to));
    for (size_t at = 0; at < count; at++) {
        REQUIRE(handle_is(from[at], HANDLE_NODE) && handle_is(to[at], HANDLE_NODE));
        REQUIRE(from[at]->graph == graph && to[at]->graph == graph && from[at] != to[at]);
        APPEND(to[at]->dependencies, to[at]->dependency_count, from[at]);
    }
    return CUDA_SUCCESS;
}

API(cuGraphAddDependencies_v2)(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                               UNUSED const CUgraphEdgeData *edges, size_t count) {
    return sim_cuGraphAddDependencies(graph, from, to, count);
}

/* With no room given, only the count. */
static CUresult list(CUgraphNode *room, size_t *count, const CUgraphNode *nodes, size_t node_count) {
    REQUIRE(count);
    for (size_t at = 0; room && at < *count; at++)
        room[at] = at < node_count ? nodes[at] : NULL;
    return ANSWER(count, room ? MIN(*count, node_count) : node_count);
}

API(cuGraphGetNodes)(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    CHECK_GRAPH(graph);
    return list(nodes, count, graph->nodes, graph->node_count);
}

API(cuGraphNodeGetDependencies)(CUgraphNode node, CUgraphNode *dependencies, size_t *count) {
    REQUIRE(handle_is(node, HANDLE_NODE));
    return list(dependencies, count, node->dependencies, node->dependency_count);
}

API(cuGraphNodeGetDependencies_v2)(CUgraphNode node, CUgraphNode *dependencies, CUgraphEdgeData *edges,
                                   size_t *count) {
    TRY(sim_cuGraphNodeGetDependencies(node, dependencies, count));
    if (edges && dependencies)
        memset(edges, 0, *count * sizeof *edges);
    return CUDA_SUCCESS;
}

API(cuGraphNodeGetType)(CUgraphNode node, CUgraphNodeType *type) {
    REQUIRE(handle_is(node, HANDLE_NODE));
    return ANSWER(type, node->parameters.type);
}

API(cuGraphChildGraphNodeGetGraph)(CUgraphNode node, CUgraph *child) {
    CHECK_NODE(node, CU_GRAPH_NODE_TYPE_GRAPH);
    return ANSWER(child, node->parameters.graph.graph);
}

API(cuGraphMemAllocNodeGetParams)(CUgraphNode node, CUDA_MEM_ALLOC_NODE_PARAMS *parameters) {
    CHECK_NODE(node, CU_GRAPH_NODE_TYPE_MEM_ALLOC);
    CUDA_MEM_ALLOC_NODE_PARAMS_v2 *own = &node->parameters.alloc;
    return ANSWER(parameters,
                  ((CUDA_MEM_ALLOC_NODE_PARAMS){own->poolProps, NULL, 0, own->bytesize, own->dptr}));
}

API(cuGraphMemFreeNodeGetParams)(CUgraphNode node, CUdeviceptr *address) {
    CHECK_NODE(node, CU_GRAPH_NODE_TYPE_MEM_FREE);
    return ANSWER(address, node->parameters.free.dptr);
}
