/* The calls that make and end contexts. A context has no size: the broker admits the job and charges an
 * estimate, the driver makes the context, and the broker measures what it really took. */
#include "core/lifecycle.h"

#include <string.h>

#include "core/keeper.h"
#include "core/process.h"
#include "core/room.h"
#include "link/log.h"
#include "loader/driver.h"

DRIVER_FUNCTION(cuCtxFromGreenCtx);
DRIVER_FUNCTION(cuCtxGetDevice);
DRIVER_FUNCTION(cuCtxPopCurrent_v2);
DRIVER_FUNCTION(cuCtxPushCurrent_v2);
DRIVER_FUNCTION(cuDevicePrimaryCtxGetState);
DRIVER_FUNCTION(cuMemGetInfo_v2);

/* A GPU's contexts are made and ended one at a time, so that each measurement has one cause. */
static struct device {
    pthread_mutex_t lock;
    struct context *primary; /* while it is active */
    unsigned retains;        /* as far as the shim has seen */
} devices[WIRE_MAX_GPUS];

__attribute__((constructor)) static void forget_devices(void) {
    pthread_mutexattr_t recursive; /* a keeper's driver call may find a context to adopt */
    pthread_mutexattr_init(&recursive);
    pthread_mutexattr_settype(&recursive, PTHREAD_MUTEX_RECURSIVE);
    memset(devices, 0, sizeof devices);
    for (unsigned index = 0; index < WIRE_MAX_GPUS; index++)
        pthread_mutex_init(&devices[index].lock, &recursive);
}

KEEPER(.forked = forget_devices)

static struct device *lock_device(struct gpu *gpu) {
    pthread_mutex_lock(&devices[gpu->device].lock);
    return &devices[gpu->device];
}

static CUresult unlock_device(struct gpu *gpu, CUresult result) {
    room_end();
    pthread_mutex_unlock(&devices[gpu->device].lock);
    return result;
}

/* Each success is followed by `record_if_it_fits` or `withdraw`. */
static CUresult admit(struct gpu *gpu) {
    keepers_trim(gpu);
    struct wire_frame frame = {.kind = KIND_CONTEXT, .flags = FLAG_PATIENT};
    if (!gpu_ask(gpu, &frame, NULL, NEED_FULLY))
        return frame.kind == KIND_REFUSED ? CUDA_ERROR_NOT_PERMITTED : CUDA_ERROR_OUT_OF_MEMORY;
    gpu->contexts++;
    return CUDA_SUCCESS;
}

/* One context fewer: it was not made after all, or has ended. */
static CUresult withdraw(struct gpu *gpu, CUresult result) {
    gpu->contexts--;
    gpu_measure(gpu);
    return result;
}

static void forget_context(struct context *context) {
    keepers_context_ended(context);
    for (unsigned index = 0; index < MAX_CONTEXTS; index++) {
        struct context *other = context_at(index);
        if (other && other->green && other->primary == context)
            context_remove(other);
    }
    struct gpu *gpu = context->gpu;
    if (devices[gpu->device].primary == context)
        devices[gpu->device].primary = NULL;
    context_remove(context);
    withdraw(gpu, CUDA_SUCCESS);
}

/* After NULL the caller destroys the context and withdraws. */
static struct context *record_if_it_fits(struct gpu *gpu, CUcontext handle, bool adopted) {
    if (!gpu_report_contexts(gpu, FLAG_CREATED))
        return NULL;
    struct context *context = context_add(handle, (struct context){.gpu = gpu, .adopted = adopted});
    if (!context)
        log_once("a process can have at most %d contexts.", MAX_CONTEXTS);
    return context;
}

CUresult context_adopt(CUcontext handle, struct context **context) {
    CUdevice device;
    CUcontext popped;
    struct gpu *gpu;
    CUresult result = REAL(cuCtxPushCurrent_v2)(handle);
    if (result != CUDA_SUCCESS)
        return result;
    /* A primary context that was reset stays current, and may still name its device. It is no context. */
    if ((result = REAL(cuMemGetInfo_v2)(&(size_t){0}, &(size_t){0})) == CUDA_SUCCESS)
        result = REAL(cuCtxGetDevice)(&device);
    REAL(cuCtxPopCurrent_v2)(&popped);
    if (result != CUDA_SUCCESS || (result = gpu_of_device(device, &gpu)) != CUDA_SUCCESS)
        return result;
    lock_device(gpu);
    struct context *found = context_find(handle);
    if (found)
        *context = context_owner(found);
    else if ((result = admit(gpu)) == CUDA_SUCCESS && !(*context = record_if_it_fits(gpu, handle, true)))
        result = withdraw(gpu, CUDA_ERROR_OUT_OF_MEMORY);
    return unlock_device(gpu, result);
}

/* Contexts of the program's own. */

static CUresult begin_creating(CUdevice device, struct gpu **gpu) {
    CUresult result = gpu_of_device(device, gpu);
    if (result != CUDA_SUCCESS)
        return result;
    lock_device(*gpu);
    result = admit(*gpu);
    return result == CUDA_SUCCESS ? result : unlock_device(*gpu, result);
}

static CUresult destroy(CUcontext handle, CUresult (*call)(CUcontext)) {
    struct context *context = context_find(handle);
    if (!context || context->green)
        return call(handle);
    struct gpu *gpu = context->gpu;
    if (lock_device(gpu)->primary == context || context->handle != handle)
        return unlock_device(gpu, call(handle));
    context->ending = true;
    keepers_context_ending(context);
    CUresult result = call(handle);
    if (result == CUDA_SUCCESS)
        forget_context(context);
    else
        context->ending = false;
    return unlock_device(gpu, result);
}

HOOK(cuCtxDestroy_v2, CUcontext handle) {
    return destroy(handle, REAL(cuCtxDestroy_v2));
}

HOOK(cuCtxDestroy, CUcontext handle) {
    return destroy(handle, REAL(cuCtxDestroy));
}

static CUresult finish_creating(struct gpu *gpu, CUcontext *handle, CUresult result) {
    if (result == CUDA_SUCCESS && !record_if_it_fits(gpu, *handle, false)) {
        REAL(cuCtxDestroy_v2)(*handle);
        *handle = NULL;
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    return unlock_device(gpu, result == CUDA_SUCCESS ? result : withdraw(gpu, result));
}

HOOK(cuCtxCreate, CUcontext *handle, unsigned flags, CUdevice device) {
    struct gpu *gpu;
    CUresult result = begin_creating(device, &gpu);
    return result ? result
                  : finish_creating(gpu, handle, WITH_ROOM(gpu, REAL(cuCtxCreate)(handle, flags, device)));
}

HOOK(cuCtxCreate_v2, CUcontext *handle, unsigned flags, CUdevice device) {
    struct gpu *gpu;
    CUresult result = begin_creating(device, &gpu);
    return result ? result
                  : finish_creating(gpu, handle, WITH_ROOM(gpu, REAL(cuCtxCreate_v2)(handle, flags, device)));
}

HOOK(cuCtxCreate_v3, CUcontext *handle, CUexecAffinityParam *affinity, int count, unsigned flags,
     CUdevice device) {
    struct gpu *gpu;
    CUresult result = begin_creating(device, &gpu);
    return result ? result
                  : finish_creating(
                        gpu, handle,
                        WITH_ROOM(gpu, REAL(cuCtxCreate_v3)(handle, affinity, count, flags, device)));
}

HOOK(cuCtxCreate_v4, CUcontext *handle, CUctxCreateParams *parameters, unsigned flags, CUdevice device) {
    struct gpu *gpu;
    CUresult result = begin_creating(device, &gpu);
    return result ? result
                  : finish_creating(gpu, handle,
                                    WITH_ROOM(gpu, REAL(cuCtxCreate_v4)(handle, parameters, flags, device)));
}

HOOK(cuCtxAttach, CUcontext *handle, unsigned flags) {
    CUresult result = REAL(cuCtxAttach)(handle, flags);
    struct context *context = result == CUDA_SUCCESS ? context_find(*handle) : NULL;
    if (context)
        context->attachments++;
    return result;
}

HOOK(cuCtxDetach, CUcontext handle) {
    struct context *context = context_find(handle);
    if (!context || !context->attachments)
        return destroy(handle, REAL(cuCtxDetach));
    CUresult result = REAL(cuCtxDetach)(handle);
    context->attachments -= result == CUDA_SUCCESS;
    return result;
}

/* The primary context. */

static bool primary_is_active(CUdevice device, bool if_unknown) {
    unsigned flags;
    int active;
    return REAL(cuDevicePrimaryCtxGetState)(device, &flags, &active) == CUDA_SUCCESS ? active : if_unknown;
}

/* Around a call that may end the primary context. Only the driver knows of every retain, so it is asked
 * afterwards whether the context did end. */
static void before_letting_go(struct device *device, bool is_last) {
    if (device->primary && is_last) {
        device->primary->ending = true;
        keepers_context_ending(device->primary);
    }
}

static void after_letting_go(struct device *device, CUresult result) {
    struct context *primary = device->primary;
    if (primary && result == CUDA_SUCCESS && !primary_is_active(primary->gpu->device, !primary->ending))
        forget_context(primary);
    else if (primary)
        primary->ending = false;
}

static CUresult retain(struct gpu *gpu, CUcontext *handle);

/* A primary context that was adopted is known only by its handle, which a retain gives. */
static void find_adopted_primary(struct gpu *gpu);

static CUresult release(CUdevice ordinal, CUresult (*call)(CUdevice), bool resets) {
    struct gpu *gpu = gpu_if_open(ordinal);
    if (!gpu)
        return call(ordinal);
    struct device *device = lock_device(gpu);
    find_adopted_primary(gpu);
    before_letting_go(device, resets || device->retains <= 1);
    CUresult result = call(ordinal);
    device->retains -= result == CUDA_SUCCESS && !resets && device->retains;
    after_letting_go(device, result);
    return unlock_device(gpu, result);
}

HOOK(cuDevicePrimaryCtxRelease_v2, CUdevice device) {
    return release(device, REAL(cuDevicePrimaryCtxRelease_v2), false);
}

HOOK(cuDevicePrimaryCtxRelease, CUdevice device) {
    return release(device, REAL(cuDevicePrimaryCtxRelease), false);
}

HOOK(cuDevicePrimaryCtxReset_v2, CUdevice device) {
    return release(device, REAL(cuDevicePrimaryCtxReset_v2), true);
}

HOOK(cuDevicePrimaryCtxReset, CUdevice device) {
    return release(device, REAL(cuDevicePrimaryCtxReset), true);
}

HOOK(cuDevicePrimaryCtxRetain, CUcontext *handle, CUdevice ordinal) {
    struct gpu *gpu;
    CUresult result = gpu_of_device(ordinal, &gpu);
    if (result != CUDA_SUCCESS)
        return result;
    lock_device(gpu);
    return unlock_device(gpu, retain(gpu, handle));
}

static void undo_retain(CUdevice device) {
    (DRIVER_HAS(cuDevicePrimaryCtxRelease_v2) ? real_cuDevicePrimaryCtxRelease_v2
                                              : REAL(cuDevicePrimaryCtxRelease))(device);
}

static void find_adopted_primary(struct gpu *gpu) {
    CUcontext handle;
    if (devices[gpu->device].primary || !gpu->contexts || !primary_is_active(gpu->device, false) ||
        REAL(cuDevicePrimaryCtxRetain)(&handle, gpu->device) != CUDA_SUCCESS)
        return;
    devices[gpu->device].primary = context_find(handle);
    undo_retain(gpu->device);
}

static CUresult retain(struct gpu *gpu, CUcontext *handle) {
    struct device *device = &devices[gpu->device];
    find_adopted_primary(gpu);
    bool is_new = !device->primary;
    CUresult result = is_new ? admit(gpu) : CUDA_SUCCESS;
    if (result != CUDA_SUCCESS)
        return result;
    result = WITH_ROOM(gpu, REAL(cuDevicePrimaryCtxRetain)(handle, gpu->device));
    if (is_new && result == CUDA_SUCCESS && !(device->primary = record_if_it_fits(gpu, *handle, false))) {
        undo_retain(gpu->device);
        if (device->retains) /* from before a reset, and they would keep it alive */
            REAL(cuDevicePrimaryCtxReset_v2)(gpu->device);
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    device->retains += result == CUDA_SUCCESS;
    return is_new && result != CUDA_SUCCESS ? withdraw(gpu, result) : result;
}

/* Green contexts. Each retains the primary context, which the driver makes if need be. */

HOOK(cuGreenCtxCreate, CUgreenCtx *green, CUdevResourceDesc resources, CUdevice ordinal, unsigned flags) {
    struct gpu *gpu;
    CUcontext handle;
    CUresult result = gpu_of_device(ordinal, &gpu);
    if (result != CUDA_SUCCESS)
        return result;
    struct device *device = lock_device(gpu);
    if ((result = retain(gpu, &handle)) != CUDA_SUCCESS)
        return unlock_device(gpu, result);
    if ((result = WITH_ROOM(gpu, REAL(cuGreenCtxCreate)(green, resources, ordinal, flags))) == CUDA_SUCCESS) {
        device->retains++;
        if (REAL(cuCtxFromGreenCtx)(&handle, *green) == CUDA_SUCCESS)
            context_add(handle, (struct context){.gpu = gpu, .green = *green, .primary = device->primary});
        gpu_measure(gpu);
    }
    release(ordinal, REAL(cuDevicePrimaryCtxRelease_v2), false);
    return unlock_device(gpu, result);
}

HOOK(cuGreenCtxDestroy, CUgreenCtx green) {
    struct context *record = NULL;
    for (unsigned index = 0; green && !record && index < MAX_CONTEXTS; index++)
        if ((record = context_at(index)) && record->green != green)
            record = NULL;
    if (!record)
        return REAL(cuGreenCtxDestroy)(green);
    struct gpu *gpu = record->gpu;
    struct device *device = lock_device(gpu);
    before_letting_go(device, device->retains <= 1);
    CUresult result = REAL(cuGreenCtxDestroy)(green);
    if (result == CUDA_SUCCESS) {
        context_remove(record);
        device->retains -= device->retains > 0;
    }
    after_letting_go(device, result);
    if (device->primary)
        gpu_measure(gpu);
    return unlock_device(gpu, result);
}
