/* Instantiated graphs. One is a list of steps in an order that respects the dependencies. */
#include "graphs.h"

struct step {
    CUgraphNodeParams parameters;
    struct allocation *allocation;
};

struct plan {
    struct step *steps;
    size_t step_count;
    CUuserObject *objects;
    size_t object_count;
};

struct CUgraphExec_st {
    struct plan plan;
    uint64_t flags, graph_id;
    struct memory *memory;
    struct mark last_launch;
    CUgraphExec next;
};
static CUgraphExec executables;

CUresult node_perform(CUstream stream, const CUgraphNodeParams *node) {
    switch (node->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        return kernel_launch(stream, node->kernel.func ?: (CUfunction)node->kernel.kern);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        return queue_copy(stream, &node->memcpy);
    case CU_GRAPH_NODE_TYPE_MEMSET:
        return queue_fill(stream, &node->memset);
    case CU_GRAPH_NODE_TYPE_HOST:
        return queue_host_function(stream, node->host.fn, node->host.userData);
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        return event_record(node->eventRecord.event, stream);
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
        CHECK_HANDLE(node->eventWait.event, HANDLE_EVENT);
        stream_await(stream, node->eventWait.event->mark);
        return CUDA_SUCCESS;
    default:
        return CUDA_SUCCESS;
    }
}

static void plan_graph(struct plan *plan, CUgraph graph, uint64_t visit);

static void plan_node(struct plan *plan, CUgraphNode node, uint64_t visit) {
    if (node->visit == visit)
        return;
    node->visit = visit;
    for (size_t at = 0; at < node->dependency_count; at++)
        plan_node(plan, node->dependencies[at], visit);
    if (node->parameters.type == CU_GRAPH_NODE_TYPE_GRAPH)
        plan_graph(plan, node->parameters.graph.graph, visit);
    if (node->allocation)
        node->allocation->references++;
    APPEND(plan->steps, plan->step_count, ((struct step){node->parameters, node->allocation}));
}

static void plan_graph(struct plan *plan, CUgraph graph, uint64_t visit) {
    for (size_t at = 0; at < graph->node_count; at++)
        plan_node(plan, graph->nodes[at], visit);
    for (size_t at = 0; at < graph->object_count; at++) {
        user_object_hold(graph->objects[at]);
        APPEND(plan->objects, plan->object_count, graph->objects[at]);
    }
}

static struct plan plan_of(CUgraph graph) {
    struct plan plan = {0};
    plan_graph(&plan, graph, machine_serial(driver.machine));
    return plan;
}

static void plan_drop(struct plan plan) {
    for (size_t at = 0; at < plan.step_count; at++)
        allocation_unreference(plan.steps[at].allocation);
    free(plan.steps);
    user_objects_drop(plan.objects, plan.object_count);
}

static void destroy(void *handle) {
    CUgraphExec executable = handle, *link = &executables;
    while (*link != executable)
        link = &(*link)->next;
    *link = executable->next;
    handle_remove(executable);
    memory_release(executable->memory);
    if (executable->plan.object_count) /* its host nodes may still need them */
        mark_reach(executable->last_launch);
    plan_drop(executable->plan);
    free(executable);
}

API(cuGraphInstantiateWithFlags)(CUgraphExec *created, CUgraph graph, unsigned long long flags) {
    CURRENT_CONTEXT(context);
    REQUIRE(created && handle_is(graph, HANDLE_GRAPH) && !(flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD));
    bool has_memory_nodes = graph_has_memory_nodes(graph);
    for (CUgraphExec other = executables; has_memory_nodes && other; other = other->next)
        if (other->graph_id == graph->id)
            return CUDA_ERROR_NOT_SUPPORTED; /* both would have the same addresses */
    struct memory *memory;
    TRY(memory_create(&memory, context->card, SWITCH(GRAPH_EXEC_BYTES)));
    CUgraphExec executable = *created = zeroed(sizeof *executable);
    *executable = (struct CUgraphExec_st){plan_of(graph), flags, graph->id, memory, .next = executables};
    handle_add_to(context->owner, executables = executable, HANDLE_EXECUTABLE, destroy);
    return CUDA_SUCCESS;
}

API_ALIAS(cuGraphInstantiate, cuGraphInstantiate_v2)
API(cuGraphInstantiate_v2)(CUgraphExec *created, CUgraph graph, CUgraphNode *failed_node, char *log,
                           size_t log_size) {
    OPTIONAL(failed_node, NULL);
    if (log && log_size)
        log[0] = '\0';
    return sim_cuGraphInstantiateWithFlags(created, graph, 0);
}

API(cuGraphInstantiateWithParams)(CUgraphExec *created, CUgraph graph,
                                  CUDA_GRAPH_INSTANTIATE_PARAMS *parameters) {
    REQUIRE(parameters);
    parameters->hErrNode_out = NULL;
    parameters->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
    TRY(sim_cuGraphInstantiateWithFlags(created, graph,
                                        parameters->flags & ~CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD));
    bool uploads = parameters->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD;
    CUresult result = uploads ? sim_cuGraphUpload(*created, parameters->hUploadStream) : CUDA_SUCCESS;
    if (result)
        destroy(*created);
    else
        parameters->result_out = CUDA_GRAPH_INSTANTIATE_SUCCESS;
    return result;
}

API(cuGraphExecDestroy)(CUgraphExec executable) {
    REQUIRE(handle_is(executable, HANDLE_EXECUTABLE));
    destroy(executable);
    return CUDA_SUCCESS;
}

API(cuGraphExecGetFlags)(CUgraphExec executable, cuuint64_t *flags) {
    REQUIRE(handle_is(executable, HANDLE_EXECUTABLE));
    return ANSWER(flags, executable->flags);
}

API(cuGraphExecUpdate)(CUgraphExec executable, CUgraph graph, CUgraphNode *failed_node,
                       CUgraphExecUpdateResult *outcome) {
    REQUIRE(handle_is(executable, HANDLE_EXECUTABLE) && handle_is(graph, HANDLE_GRAPH) && outcome);
    struct plan unwanted = plan_of(graph), old = executable->plan;
    bool alike = unwanted.step_count == old.step_count;
    for (size_t at = 0; alike && at < old.step_count; at++)
        alike = unwanted.steps[at].parameters.type == old.steps[at].parameters.type;
    if (alike) {
        executable->plan = unwanted;
        executable->graph_id = graph->id;
        unwanted = old;
    }
    plan_drop(unwanted);
    OPTIONAL(failed_node, NULL);
    *outcome = alike ? CU_GRAPH_EXEC_UPDATE_SUCCESS : CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
    return alike ? CUDA_SUCCESS : CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
}

API(cuGraphExecUpdate_v2)(CUgraphExec executable, CUgraph graph, CUgraphExecUpdateResultInfo *info) {
    REQUIRE(info);
    info->errorFromNode = NULL;
    return sim_cuGraphExecUpdate(executable, graph, &info->errorNode, &info->result);
}

static bool allocates(const struct step *step) {
    return step->parameters.type == CU_GRAPH_NODE_TYPE_MEM_ALLOC;
}

/* Reserves, on each card, the most that the launch will have allocated at once. `growths` starts as zeros. */
static CUresult reserve_for(const struct plan *plan, CUstream stream, struct growth growths[MAX_GPUS]) {
    for (const struct step *step = plan->steps; step < plan->steps + plan->step_count; step++)
        if (allocates(step) && step->allocation->region) /* left from the last launch, and so to be freed */
            growths[step->allocation->card].final_bytes -= allocation_cost(step->allocation);
    for (const struct step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        if (!step->allocation)
            continue;
        struct growth *growth = &growths[step->allocation->card];
        growth->uses_card = true;
        growth->final_bytes +=
            allocates(step) ? allocation_cost(step->allocation) : -allocation_cost(step->allocation);
        growth->peak_bytes = MAX(growth->peak_bytes, growth->final_bytes);
    }
    for (int card = 0; card < MAX_GPUS; card++)
        if (growths[card].peak_bytes)
            TRY(graph_memory_reserve(card, stream, growths[card]));
    return CUDA_SUCCESS;
}

static CUresult check_launchable(CUgraphExec executable, CUstream *stream) {
    REQUIRE(handle_is(executable, HANDLE_EXECUTABLE));
    TRY(stream_use(stream));
    return (*stream)->capture ? capture_spoil(*stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) : CUDA_SUCCESS;
}

API(cuGraphUpload)(CUgraphExec executable, CUstream stream) {
    struct growth growths[MAX_GPUS] = {0};
    return check_launchable(executable, &stream) ?: reserve_for(&executable->plan, stream, growths);
}

static CUresult perform(CUstream stream, const struct step *step) {
    if (!step->allocation)
        return node_perform(stream, &step->parameters);
    if (allocates(step)) {
        allocation_begin(step->allocation);
    } else {
        REQUIRE(step->allocation->region);
        graph_region_free(step->allocation->region);
    }
    return CUDA_SUCCESS;
}

API(cuGraphLaunch)(CUgraphExec executable, CUstream stream) {
    TRY(check_launchable(executable, &stream));
    const struct step *first = executable->plan.steps, *end = first + executable->plan.step_count;
    bool frees_leftovers = executable->flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    for (const struct step *step = first; step < end; step++)
        REQUIRE(!allocates(step) || !step->allocation->region || frees_leftovers);
    struct growth growths[MAX_GPUS] = {0};
    TRY(reserve_for(&executable->plan, stream, growths));
    for (const struct step *step = first; step < end; step++)
        if (allocates(step) && step->allocation->region)
            graph_region_free(step->allocation->region);
    stream_await(stream, executable->last_launch);
    for (const struct step *step = first; step < end; step++)
        TRY(perform(stream, step));
    for (int card = 0; card < MAX_GPUS; card++)
        if (growths[card].uses_card)
            graph_memory_claim(card, stream_queue(stream, (struct work){0}), growths[card]);
    executable->last_launch = stream_mark(stream);
    return CUDA_SUCCESS;
}
