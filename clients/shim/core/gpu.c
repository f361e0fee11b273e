#include "core/gpu.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/account.h"
#include "core/chore.h"
#include "core/keeper.h"
#include "link/log.h"
#include "loader/driver.h"

DRIVER_FUNCTION_AS(cuDeviceGetUuid, CUuuid *, CUdevice);
DRIVER_FUNCTION(cuCtxGetDevice);
DRIVER_FUNCTION(cuDeviceGetAttribute);
DRIVER_FUNCTION(cuMemGetInfo_v2);

static struct gpu gpus[WIRE_MAX_GPUS];
static _Atomic int gpu_count;
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;

/* Guards the moment at which a GPU becomes open, so that no new session can pass it over. */
static spin_t roll_lock;
static struct wire_page *resumed_page;

void gpus_start(int count) {
    gpu_count = count < (int)WIRE_MAX_GPUS ? count : (int)WIRE_MAX_GPUS;
}

int gpus_count(void) {
    return gpu_count;
}

struct gpu *gpu_if_open(CUdevice device) {
    return device >= 0 && device < gpu_count && gpus[device].open ? &gpus[device] : NULL;
}

struct gpu *gpu_of_uuid(const uint8_t uuid[16]) {
    for (CUdevice device = 0; device < gpu_count; device++)
        if (gpus[device].open && memcmp(gpus[device].uuid, uuid, 16) == 0)
            return &gpus[device];
    return NULL;
}

bool gpu_ask(struct gpu *gpu, struct wire_frame *frame, int *fd, enum need need) {
    memcpy(frame->gpu, gpu->uuid, sizeof frame->gpu);
    return link_ask(frame, fd, need);
}

static bool has_attribute(CUdevice device, CUdevice_attribute attribute) {
    int value;
    return REAL(cuDeviceGetAttribute)(&value, attribute, device) == CUDA_SUCCESS && value;
}

/* A driver before CUDA 12.3 does not say, but the pipe does. */
static bool is_under_mps(CUdevice device) {
    const char *pipes = getenv("CUDA_MPS_PIPE_DIRECTORY");
    char control[PATH_MAX];
    snprintf(control, sizeof control, "%s/control", pipes && *pipes ? pipes : "/tmp/nvidia-mps");
    return has_attribute(device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED) || access(control, F_OK) == 0;
}

/* `flags` are those of the answer to OPEN. */
static void set_backing(struct gpu *gpu, uint32_t flags) {
    if (flags & (FLAG_POOL | FLAG_POOL_PYTORCH))
        gpu->only_pytorch = flags & FLAG_POOL_PYTORCH;
    gpu->pools = flags & FLAG_POOL || (flags & FLAG_POOL_PYTORCH && gpu->suits_a_holder);
    gpu->has_ballast |= (flags & FLAG_BALLAST) != 0; /* after a lost store, its owner may ask again later */
}

static CUresult ask_for_row(struct gpu *gpu, CUdevice device, uint32_t flags) {
    /* The first version names the card, as NVML does, also where the process sees a MIG slice of it. */
    CUuuid uuid;
    CUresult result = REAL(cuDeviceGetUuid)(&uuid, device);
    if (result != CUDA_SUCCESS)
        return result;
    gpu->device = device;
    memcpy(gpu->uuid, uuid.bytes, sizeof gpu->uuid);
    gpu->is_under_mps = is_under_mps(device);
    /* A holder's context would not fit beside ours on an exclusive card, and a holder that is killed can harm
     * MPS's other clients. */
    gpu->suits_a_holder = !has_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) && !gpu->is_under_mps;
    pthread_mutex_init(&gpu->asking, NULL);
    while (!gpu->open) {
        struct wire_page *page = link_page();
        struct wire_frame frame = {.kind = KIND_OPEN, .flags = flags};
        if (!gpu_ask(gpu, &frame, NULL, NEED_FULLY) || frame.row >= WIRE_MAX_ROWS)
            return CUDA_ERROR_NOT_PERMITTED;
        spin_lock(&roll_lock);
        if (!resumed_page || resumed_page == page) { /* else the row may be in another page: ask again */
            account_move(gpu, page, frame.row);
            set_backing(gpu, frame.flags);
            gpu->spills = frame.flags & (FLAG_SPILL_PEER | FLAG_SPILL_HOST);
            gpu->open = true;
        }
        spin_unlock(&roll_lock);
    }
    return CUDA_SUCCESS;
}

CUresult gpu_open(CUdevice device, struct gpu **gpu, uint32_t flags) {
    if (device < 0 || device >= gpu_count)
        return CUDA_ERROR_INVALID_DEVICE;
    pthread_mutex_lock(&opening);
    CUresult result = gpus[device].open ? CUDA_SUCCESS : ask_for_row(&gpus[device], device, flags);
    pthread_mutex_unlock(&opening);
    *gpu = gpu_if_open(device);
    return result;
}

void gpu_standing(struct gpu *gpu, uint64_t *total_bytes, uint64_t *free_bytes) {
    struct standing standing = account_standing(gpu);
    *total_bytes = standing.limit_bytes;
    *free_bytes = standing.free_bytes;
}

static bool ask_to_measure(struct gpu *gpu, uint32_t flags) {
    keepers_refresh(gpu);
    struct wire_frame frame = {.kind = KIND_MEASURE, .flags = flags, .count = gpu->contexts};
    /* With no broker nothing is lost: the next one measures every process that resumes. */
    return gpu_ask(gpu, &frame, NULL, NEED_NOT) || frame.kind == 0;
}

bool gpu_report_contexts(struct gpu *gpu, uint32_t flags) {
    gpu->overtaken = false;
    gpu->level = 0;
    gpu->stale = FRESH;
    return ask_to_measure(gpu, flags);
}

void gpu_measure(struct gpu *gpu) {
    gpu_report_contexts(gpu, 0);
}

/* A block that is charged but not yet on the card makes the figure too low. The GPU then stays stale. */
static void try_to_settle(struct gpu *gpu) {
    if (!atomic_compare_exchange_strong(&gpu->stale, &(enum staleness){DUE}, TRIED))
        return;
    ask_to_measure(gpu, 0);
    if (gpu->stale == TRIED)
        gpu->level = 0;
    if (!gpu->overtaken)
        atomic_compare_exchange_strong(&gpu->stale, &(enum staleness){TRIED}, FRESH);
}

static bool settle_all(void) {
    for (CUdevice device = 0; device < gpu_count; device++)
        if (gpus[device].open)
            try_to_settle(&gpus[device]);
    return false;
}

/* From the driver, which answers far sooner than NVML. 0 unless the thread's context is on this GPU. */
static uint64_t read_level(struct gpu *gpu) {
    CUdevice device;
    size_t free_bytes, total_bytes;
    bool known = REAL(cuCtxGetDevice)(&device) == CUDA_SUCCESS && device == gpu->device &&
                 REAL(cuMemGetInfo_v2)(&free_bytes, &total_bytes) == CUDA_SUCCESS;
    return known ? free_bytes + gpu->own.used : 0;
}

uint64_t gpu_unmeasured_bytes(struct gpu *gpu) {
    uint64_t before = gpu->level, now = before ? read_level(gpu) : 0;
    return now && now < before ? before - now : 0;
}

void gpu_measure_soon(struct gpu *gpu) {
    static struct chore settling = {.step = settle_all, .delay_ms = 100};
    gpu->stale = DUE;
    if (!gpu->level)
        gpu->level = read_level(gpu);
    chore_start(&settling);
}

static bool refresh_all(void) {
    bool again = false;
    for (CUdevice device = 0; device < gpus_count(); device++) {
        struct gpu *gpu = gpu_if_open(device);
        again |= gpu && keepers_refresh(gpu);
    }
    return again;
}

void gpus_poll(void) {
    static struct chore poll = {.step = refresh_all, .delay_ms = 50};
    chore_start(&poll);
}

static bool resume(struct gpu *gpu, struct session *session) {
    struct wire_frame request = {.kind = KIND_OPEN, .flags = FLAG_RESUMED, .count = gpu->contexts};
    struct message reply;
    memcpy(request.gpu, gpu->uuid, sizeof request.gpu);
    request.size = account_freeze(gpu);
    request.slab = gpu->parked_bytes;
    bool answered = session_ask(session, &request, &reply);
    bool accepted = answered && reply.frame.kind == KIND_OK && reply.frame.row < WIRE_MAX_ROWS;
    account_move(gpu, accepted ? session->page : NULL, accepted ? reply.frame.row : 0);
    if (answered) {
        set_backing(gpu, accepted ? reply.frame.flags : 0);
        log_unless_repeated(reply.text);
        message_discard(&reply);
    }
    return answered;
}

bool gpus_resume(struct session *session) {
    spin_lock(&roll_lock);
    resumed_page = session->page;
    spin_unlock(&roll_lock);
    for (CUdevice device = 0; device < gpu_count; device++)
        if (gpus[device].open && !resume(&gpus[device], session))
            return false;
    keepers_reconnected();
    return true;
}

void gpus_forget(void) {
    memset(gpus, 0, (size_t)gpu_count * sizeof *gpus);
    gpu_count = 0;
    roll_lock = false;
    resumed_page = NULL;
    pthread_mutex_init(&opening, NULL);
}
