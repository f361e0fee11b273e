/* Arrays and mipmapped arrays. Each belongs to a context, and ends with it. */
#include <stdlib.h>

#include "core/capture.h"
#include "core/charge.h"
#include "core/current.h"
#include "core/keeper.h"
#include "core/room.h"
#include "hooks/array_size.h"
#include "hooks/common.h"
#include "hooks/ranges.h"
#include "loader/driver.h"
#include "memory/backing.h"

/* The descriptor of the old 32-bit interface. The two-dimensional one lacks `depth` and `flags`. */
struct old_shape {
    unsigned width, height, depth;
    CUarray_format format;
    unsigned channels, flags;
};

struct old_flat_shape {
    unsigned width, height;
    CUarray_format format;
    unsigned channels;
};

struct array {
    struct range handle;
    struct context *context;
    uint64_t bytes;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ranges arrays;

/* Charges for an array that is about to be made. On success, `finish` must follow. */
static CUresult prepare(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels, struct array **prepared) {
    struct context *context;
    CUresult result = context_current(&context);
    if (result != CUDA_SUCCESS)
        return result;
    uint64_t bytes = 0;
    if (!(shape->Flags &
          (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING))) { /* cuMemCreate backs those */
        CUstreamCaptureMode mode = capture_relax();
        bytes = array_size(shape, levels, context->gpu->device);
        capture_restore(mode);
    }
    if (bytes > SMALL_BYTES)
        bytes = round_up(bytes, PAGE_BYTES);
    struct array *array = malloc(sizeof *array);
    if (!array)
        return CUDA_ERROR_OUT_OF_MEMORY;
    while (bytes && !account_charge(context->gpu, bytes))
        if (!account_await_aside()) {
            free(array);
            return CUDA_ERROR_OUT_OF_MEMORY;
        }
    *array = (struct array){.context = context, .bytes = bytes};
    *prepared = array;
    return CUDA_SUCCESS;
}

/* Each change is measured too, for what the size leaves out: shared pages, and memory bound to the array. */
static void discard(struct array *array) {
    account_refund(array->context->gpu, array->bytes);
    gpu_measure_soon(array->context->gpu);
    free(array);
}

static void keep(struct array *array, void *handle) {
    array->handle = (struct range){(uintptr_t)handle, 1};
    gpu_measure_soon(array->context->gpu);
    pthread_mutex_lock(&lock);
    bool kept = ranges_add(&arrays, &array->handle);
    pthread_mutex_unlock(&lock);
    if (!kept)
        discard(array);
}

static CUresult finish(struct array *array, CUresult result, void *handle) {
    if (result == CUDA_SUCCESS)
        keep(array, handle);
    else
        discard(array);
    room_end();
    return result;
}

HOOK(cuArrayCreate_v2, CUarray *handle, const CUDA_ARRAY_DESCRIPTOR *flat) {
    if (!handle || !flat)
        return REAL(cuArrayCreate_v2)(handle, flat);
    struct array *array;
    CUDA_ARRAY3D_DESCRIPTOR shape = {flat->Width, flat->Height, 0, flat->Format, flat->NumChannels, 0};
    CUresult result = prepare(&shape, 0, &array);
    if (result != CUDA_SUCCESS)
        return result;
    result = WITH_ROOM(array->context->gpu, REAL(cuArrayCreate_v2)(handle, flat));
    return finish(array, result, *handle);
}

HOOK(cuArrayCreate, CUarray *handle, const struct old_flat_shape *old) {
    if (!handle || !old)
        return REAL(cuArrayCreate)(handle, old);
    struct array *array;
    CUDA_ARRAY3D_DESCRIPTOR shape = {old->width, old->height, 0, old->format, old->channels, 0};
    CUresult result = prepare(&shape, 0, &array);
    if (result != CUDA_SUCCESS)
        return result;
    result = WITH_ROOM(array->context->gpu, REAL(cuArrayCreate)(handle, old));
    return finish(array, result, *handle);
}

HOOK(cuArray3DCreate_v2, CUarray *handle, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    if (!handle || !shape)
        return REAL(cuArray3DCreate_v2)(handle, shape);
    struct array *array;
    CUresult result = prepare(shape, 0, &array);
    if (result != CUDA_SUCCESS)
        return result;
    result = WITH_ROOM(array->context->gpu, REAL(cuArray3DCreate_v2)(handle, shape));
    return finish(array, result, *handle);
}

HOOK(cuArray3DCreate, CUarray *handle, const struct old_shape *old) {
    if (!handle || !old)
        return REAL(cuArray3DCreate)(handle, old);
    struct array *array;
    CUDA_ARRAY3D_DESCRIPTOR shape = {old->width,  old->height,   old->depth,
                                     old->format, old->channels, old->flags};
    CUresult result = prepare(&shape, 0, &array);
    if (result != CUDA_SUCCESS)
        return result;
    result = WITH_ROOM(array->context->gpu, REAL(cuArray3DCreate)(handle, old));
    return finish(array, result, *handle);
}

HOOK(cuMipmappedArrayCreate, CUmipmappedArray *handle, const CUDA_ARRAY3D_DESCRIPTOR *shape,
     unsigned levels) {
    if (!handle || !shape)
        return REAL(cuMipmappedArrayCreate)(handle, shape, levels);
    struct array *array;
    CUresult result = prepare(shape, levels ? levels : 1, &array);
    if (result != CUDA_SUCCESS)
        return result;
    result = WITH_ROOM(array->context->gpu, REAL(cuMipmappedArrayCreate)(handle, shape, levels));
    return finish(array, result, *handle);
}

/* Taken out before the driver's call, after which another thread may be given the same handle. */
static struct array *take(void *handle) {
    pthread_mutex_lock(&lock);
    struct array *array = ranges_at(&arrays, (uintptr_t)handle);
    if (array)
        ranges_remove(&arrays, &array->handle);
    pthread_mutex_unlock(&lock);
    return array;
}

static CUresult destroyed(struct array *array, CUresult result, void *handle) {
    if (array && result == CUDA_SUCCESS)
        discard(array);
    else if (array)
        keep(array, handle);
    return result;
}

HOOK(cuArrayDestroy, CUarray handle) {
    struct array *array = take(handle);
    return destroyed(array, REAL(cuArrayDestroy)(handle), handle);
}

HOOK(cuMipmappedArrayDestroy, CUmipmappedArray handle) {
    struct array *array = take(handle);
    return destroyed(array, REAL(cuMipmappedArrayDestroy)(handle), handle);
}

static void discard_context(struct context *context) {
    pthread_mutex_lock(&lock);
    uint64_t next = 0;
    for (struct array *array; (array = ranges_first(&arrays, next, UINT64_MAX));) {
        next = array->handle.start + 1;
        if (array->context == context) {
            ranges_remove(&arrays, &array->handle);
            discard(array);
        }
    }
    pthread_mutex_unlock(&lock);
}

static void forget_all(void) {
    arrays = (struct ranges){0};
    pthread_mutex_init(&lock, NULL);
}

KEEPER(.context_ended = discard_context, .forked = forget_all)
