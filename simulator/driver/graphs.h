/* Graphs, between the files that build, capture and launch them. */
#pragma once

#include "driver.h"

struct CUgraphNode_st {
    CUgraph graph;
    CUgraphNodeParams parameters;
    struct allocation *allocation; /* of an allocation or a free node */
    CUgraphNode *dependencies;
    size_t dependency_count;
    uint64_t visit;
};

struct CUgraph_st {
    CUgraphNode *nodes;
    size_t node_count;
    CUuserObject *objects; /* once for each reference */
    size_t object_count;
    uint64_t id;
};

/* graphs.c */
CUresult graph_add(CUgraphNode *added, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                   CUgraphNodeParams *parameters);
void graph_destroy(CUgraph graph);
bool graph_has_memory_nodes(CUgraph graph);

/* user_objects.c */
void user_object_hold(CUuserObject object);
void user_objects_drop(CUuserObject *objects, size_t count);

/* graph_memory.c: an allocation has its address from the start, and memory from a launch to its free. */
struct allocation {
    CUdeviceptr start;
    size_t size;
    int card;
    struct access access;
    struct region *region; /* while it is allocated */
    int references;
    struct allocation *next;
};
CUresult allocation_create(struct allocation **created, CUDA_MEM_ALLOC_NODE_PARAMS_v2 *parameters);
/* With a new reference, or NULL. */
struct allocation *allocation_at(CUdeviceptr start);
void allocation_unreference(struct allocation *allocation);
void allocation_begin(struct allocation *allocation);
static inline int64_t allocation_cost(const struct allocation *allocation) {
    return round_up(allocation->size, PAGE_BYTES);
}
/* How much more a launch has allocated on a card than there was before it: at the most, and at its end. */
struct growth {
    bool uses_card;
    int64_t peak_bytes, final_bytes;
};
/* Has the card keep enough for a launch in that stream. */
CUresult graph_memory_reserve(int card, CUstream stream, struct growth growth);
/* Keeps a launch's memory from other streams, and from a trim, until then. */
void graph_memory_claim(int card, struct mark until, struct growth growth);
