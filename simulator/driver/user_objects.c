/* User objects: a program's destructor, called when no graph needs its data any more. */
#include "graphs.h"

struct CUuserObject_st {
    CUhostFn destroy;
    void *data;
    unsigned references;
};

static void drop(CUuserObject object, unsigned count) {
    if ((object->references -= count))
        return;
    handle_remove(object);
    driver_unlock();
    object->destroy(object->data);
    driver_lock();
    free(object);
}

void user_object_hold(CUuserObject object) {
    object->references++;
}

void user_objects_drop(CUuserObject *objects, size_t count) {
    while (count--)
        drop(objects[count], 1);
    free(objects);
}

API(cuUserObjectCreate)(CUuserObject *created, void *data, CUhostFn destroy, unsigned references,
                        unsigned flags) {
    REQUIRE(created && destroy && references && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    handle_add(*created = zeroed(sizeof **created), HANDLE_USER_OBJECT);
    **created = (struct CUuserObject_st){destroy, data, references};
    return CUDA_SUCCESS;
}

API(cuUserObjectRetain)(CUuserObject object, unsigned count) {
    REQUIRE(handle_is(object, HANDLE_USER_OBJECT) && count);
    object->references += count;
    return CUDA_SUCCESS;
}

API(cuUserObjectRelease)(CUuserObject object, unsigned count) {
    REQUIRE(handle_is(object, HANDLE_USER_OBJECT) && count && count <= object->references);
    drop(object, count);
    return CUDA_SUCCESS;
}

API(cuGraphRetainUserObject)(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
    REQUIRE(handle_is(graph, HANDLE_GRAPH) && handle_is(object, HANDLE_USER_OBJECT) && count);
    if (!(flags & CU_GRAPH_USER_OBJECT_MOVE))
        object->references += count;
    while (count--)
        APPEND(graph->objects, graph->object_count, object);
    return CUDA_SUCCESS;
}

API(cuGraphReleaseUserObject)(CUgraph graph, CUuserObject object, unsigned count) {
    REQUIRE(handle_is(graph, HANDLE_GRAPH) && handle_is(object, HANDLE_USER_OBJECT));
    unsigned found = 0;
    for (size_t at = graph->object_count; at-- && found < count;)
        if (graph->objects[at] == object) {
            graph->objects[at] = graph->objects[--graph->object_count];
            found++;
        }
    REQUIRE(found);
    drop(object, found);
    return CUDA_SUCCESS;
}
