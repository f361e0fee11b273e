/* The memory that the driver keeps on each GPU for the allocation nodes of all graphs. */
#pragma once
#include "hooks/graph_needs.h"

typedef CUresult graph_call(CUgraphExec executable, CUstream stream);

/* Makes `call`, an upload or a launch, with the growth of graph memory charged. `first` says that this
 * executable has had neither before. A refused launch has run nothing. */
CUresult graph_memory_run(graph_call *call, CUgraphExec executable, CUstream stream,
                          const struct graph_needs *needs, bool first);
