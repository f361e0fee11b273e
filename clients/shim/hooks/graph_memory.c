#include "hooks/graph_memory.h"

#include "core/capture.h"
#include "core/charge.h"
#include "core/keeper.h"
#include "core/process.h"
#include "core/room.h"
#include "hooks/common.h"
#include "hooks/reserve.h"
#include "hooks/streams.h"
#include "loader/driver.h"
#include "memory/backing.h"

DRIVER_FUNCTION(cuDeviceGetGraphMemAttribute);
DRIVER_FUNCTION(cuGraphUpload);

static struct reserve reserves[WIRE_MAX_GPUS];

#define EACH_DEVICE(device, needs)                                                                           \
    for (CUdevice device = 0; device < MAX_DEVICES; device++)                                                \
        if ((needs)->devices >> device & 1)

static CUresult read_reserved(struct reserve *reserve, uint64_t *bytes) {
    *bytes = 0;
    return REAL(cuDeviceGetGraphMemAttribute)(reserve->gpu->device, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT,
                                              bytes);
}

static void follow(CUdevice device) {
    pthread_mutex_lock(&reserves[device].lock);
    reserve_follow(&reserves[device]);
    pthread_mutex_unlock(&reserves[device].lock);
}

HOOK(cuDeviceGraphMemTrim, CUdevice device) {
    CUresult result = REAL(cuDeviceGraphMemTrim)(device);
    if (result == CUDA_SUCCESS && device >= 0 && device < MAX_DEVICES) {
        CUstreamCaptureMode mode = capture_relax();
        follow(device);
        capture_restore(mode);
    }
    return result;
}

/* A new graph is expected to need memory of its own: if that does not fit, the charge trims what the others
 * have left unused. One that has run before may still hold its own. */
static uint64_t expected_growth(CUdevice device, const struct graph_needs *needs, bool first) {
    uint64_t least_bytes = round_up(needs->on[device].least_bytes, PAGE_BYTES);
    uint64_t reserved_bytes = reserve_size(&reserves[device]);
    return first && !needs->inherits ? least_bytes : size_minus(least_bytes, reserved_bytes);
}

static bool cover(const struct graph_needs *needs) {
    EACH_DEVICE(device, needs)
    if (!reserve_cover(&reserves[device]))
        return false;
    return true;
}

static CUresult run_in_turn(graph_call *call, CUgraphExec executable, CUstream stream,
                            const struct graph_needs *needs, bool first) {
    bool tight = false, may_be_refused = false;
    EACH_DEVICE(device, needs) {
        struct gpu *gpu = reserves[device].gpu;
        may_be_refused |= gpu->has_ballast;
        if (!has_room_for(gpu, needs->on[device].most_bytes)) {
            tight = true;
            /* The driver knows of no limit, so it would grow and not wait for another stream's graph. */
            if (frees_elsewhere(gpu, stream))
                frees_wait(gpu);
        }
        if (!reserve_advance(&reserves[device], expected_growth(device, needs, first)))
            return CUDA_ERROR_OUT_OF_MEMORY;
    }
    /* A launch cannot be undone. An upload takes the same memory and runs nothing. */
    if (tight || first || may_be_refused) {
        CUresult result = WITH_ROOM(ANY_GPU, REAL(cuGraphUpload)(executable, stream));
        if (result != CUDA_SUCCESS)
            return result;
        if (!cover(needs)) {
            stream_wait(stream);
            EACH_DEVICE(device, needs)
            REAL(cuDeviceGraphMemTrim)(device);
            return CUDA_ERROR_OUT_OF_MEMORY;
        }
    }
    CUresult result = call(executable, stream);
    if (!cover(needs))
        account_await_nothing(); /* it has been launched */
    return result;
}

CUresult graph_memory_run(graph_call *call, CUgraphExec executable, CUstream stream,
                          const struct graph_needs *needs, bool first) {
    struct gpu *gpu;
    CUresult result;
    EACH_DEVICE(device, needs)
    if ((result = gpu_of_device(device, &gpu)) != CUDA_SUCCESS)
        return result;

    CUstreamCaptureMode mode = capture_relax();
    do {
        EACH_DEVICE(device, needs)
        reserve_begin(&reserves[device], gpu_if_open(device));
        result = run_in_turn(call, executable, stream, needs, first);
        EACH_DEVICE(device, needs)
        reserve_end(&reserves[device]);
        room_end();
    } while (result == CUDA_ERROR_OUT_OF_MEMORY && account_await());
    if (result == CUDA_SUCCESS)
        frees_queued(stream); /* no trim takes memory from a graph that is still running */
    capture_restore(mode);
    return result;
}

static bool refresh_graphs(struct gpu *gpu) {
    follow(gpu->device);
    return false;
}

static void trim_graphs(struct gpu *gpu) {
    struct reserve *reserve = &reserves[gpu->device];
    pthread_mutex_lock(&reserve->lock);
    bool holds = reserve->charged_bytes != 0;
    pthread_mutex_unlock(&reserve->lock);
    if (holds) {
        frees_wait(gpu);
        REAL(cuDeviceGraphMemTrim)(gpu->device);
        follow(gpu->device);
    }
}

__attribute__((constructor)) static void reset(void) {
    for (CUdevice device = 0; device < MAX_DEVICES; device++)
        reserve_init(&reserves[device], read_reserved, OBSTACLE_GRAPH);
}

KEEPER(.trim = trim_graphs, .refresh = refresh_graphs, .forked = reset)
