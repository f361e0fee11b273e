"""A graph's memset node works on a block of either backing."""

import pytest

FILLS = r"""
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#define MUST(call) if (call) exit(printf("line %d", __LINE__))
int main(void) {
    CUcontext context;
    CUdeviceptr block;
    CUgraph graph;
    CUgraphExec executable;
    CUgraphNode first, second, third, before;
    unsigned char data[16];
    size_t count = 1;
    MUST(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
    MUST(cuMemAlloc(&block, sizeof data) || cuGraphCreate(&graph, 0));

    CUDA_MEMSET_NODE_PARAMS whole = {.dst = block, .value = 0x11, .elementSize = 1, .width = 16, .height = 1};
    MUST(cuGraphAddMemsetNode(&first, graph, NULL, 0, &whole, context));
    CUgraphNodeParams rows = {.type = CU_GRAPH_NODE_TYPE_MEMSET,
                              .memset = {block, 8, 0x2233, 2, 2, 2, context}};
    MUST(cuGraphAddNode(&second, graph, &first, NULL, 1, &rows));
    CUDA_MEMSET_NODE_PARAMS word = {block + 8, 0, 0x44556677, 4, 1, 1};
    MUST(cuGraphAddMemsetNode(&third, graph, &second, 1, &word, context));
    MUST(cuGraphAddMemsetNode(NULL, graph, NULL, 0, &word, context) != CUDA_ERROR_INVALID_VALUE);
    MUST(cuGraphNodeGetDependencies(third, &before, NULL, &count) || before != second);
    MUST(cuGraphGetNodes(graph, NULL, &count) || count != 3);

    MUST(cuGraphInstantiate(&executable, graph, 0) || cuGraphLaunch(executable, 0) || cuCtxSynchronize());
    MUST(cuMemcpyDtoH(data, block, sizeof data));
    for (size_t at = 0; at < sizeof data; at++)
        printf("%02x", data[at]);
}
"""


@pytest.mark.parametrize("backing", ["pool", "direct"])
def test_fills_keep_their_order_shape_and_value(box, backing):
    done = box.gpuquota("run", "--limit", "2GiB", "--allocator", backing, "--", box.compile(FILLS))
    assert bytes.fromhex(done.stdout) == bytes.fromhex("33223322 11111111 77665544 11111111")
    assert done.stderr == ""
