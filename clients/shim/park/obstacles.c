#include "park/obstacles.h"

#include <stdio.h>
#include <string.h>

#include "core/gpu.h"
#include "park/slots.h"

static const char *const clauses[OBSTACLE_COUNT] = {
    [OBSTACLE_MANAGED] = "it has managed memory",
    [OBSTACLE_IMPORTED] = "it has imported memory",
    [OBSTACLE_EXPORTED] = "it has exported memory",
    [OBSTACLE_IPC] = "it uses cuIpc",
    [OBSTACLE_MULTICAST] = "it uses multicast",
    [OBSTACLE_EXTERNAL] = "it has external memory or semaphores",
    [OBSTACLE_GRAPHICS] = "it uses graphics interop",
    [OBSTACLE_POOL] = "it has memory in a stream-ordered pool",
    [OBSTACLE_GRAPH] = "it has graph memory",
    [OBSTACLE_SLAB] = "it has memory from the broker's pools",
    [OBSTACLE_HOST_MAPPING] = "it maps host memory with cuMemCreate, cuMemSetAccess or a pool",
    [OBSTACLE_PEER] = "it has peer access to another GPU",
    [OBSTACLE_MPS] = "it runs under MPS",
    [OBSTACLE_WSL] = "it runs on WSL",
    [OBSTACLE_LAYERS] = "its driver has two layers, as on WSL",
    [OBSTACLE_OLD_DRIVER] = "its driver has no checkpoint calls, which came with R570",
    [OBSTACLE_UNGATED] = "it loaded CUDA before it could know that it may be parked",
    [OBSTACLE_HIDDEN_THREADS] = "it cannot see in /proc where its own threads sleep",
};

static _Atomic int64_t counts[OBSTACLE_COUNT];

void obstacle_count(enum obstacle obstacle, int64_t delta) {
    counts[obstacle] += delta;
}

static bool stands(enum obstacle obstacle) {
    for (CUdevice device = 0; device < gpus_count(); device++) {
        struct gpu *gpu = gpu_if_open(device);
        if (gpu && ((obstacle == OBSTACLE_MANAGED && gpu->own.unseen) ||
                    (obstacle == OBSTACLE_SLAB && gpu->own.pooled) ||
                    (obstacle == OBSTACLE_MPS && gpu->is_under_mps)))
            return true;
    }
    return counts[obstacle] > 0;
}

static void append(char text[OBSTACLES_BYTES], const char *clause) {
    size_t length = strlen(text);
    snprintf(text + length, OBSTACLES_BYTES - length, "%s%s", length ? ", and " : "", clause);
}

void obstacles_describe(char text[OBSTACLES_BYTES]) {
    *text = '\0';
    for (enum obstacle obstacle = NO_OBSTACLE + 1; obstacle < OBSTACLE_COUNT; obstacle++)
        if (stands(obstacle))
            append(text, clauses[obstacle]);
    if (!*text && slots_gap())
        append(text, slots_gap());
}

void obstacles_forget(void) {
    memset(counts, 0, sizeof counts);
}
