/* Green contexts: a part of the multiprocessors, beside the primary context, whose memory they use. */
#include "driver.h"

enum { SMALLEST_PART = 4 };

struct CUgreenCtx_st {
    CUcontext context;
    unsigned multiprocessors;
};

struct CUdevResourceDesc_st {
    unsigned multiprocessors;
};

static CUresult describe(CUdevResource *resource, CUdevResourceType type, unsigned multiprocessors) {
    if (type != CU_DEV_RESOURCE_TYPE_SM)
        return CUDA_ERROR_INVALID_RESOURCE_TYPE;
    return ANSWER(resource, ((CUdevResource){.type = type,
                                             .sm = {.smCount = multiprocessors,
                                                    .minSmPartitionSize = SMALLEST_PART,
                                                    .smCoscheduledAlignment = 2}}));
}

API(cuDeviceGetDevResource)(CUdevice device, CUdevResource *resource, CUdevResourceType type) {
    return device_check(device) ?: describe(resource, type, MULTIPROCESSORS);
}

API(cuCtxGetDevResource)(CUcontext context, CUdevResource *resource, CUdevResourceType type) {
    TRY(context_named(&context));
    return describe(resource, type, context->green ? context->green->multiprocessors : MULTIPROCESSORS);
}

API(cuGreenCtxGetDevResource)(CUgreenCtx green, CUdevResource *resource, CUdevResourceType type) {
    CHECK_HANDLE(green, HANDLE_GREEN);
    return describe(resource, type, green->multiprocessors);
}

API(cuDevSmResourceSplitByCount)(CUdevResource *parts, unsigned *count, const CUdevResource *whole,
                                 CUdevResource *remainder, UNUSED unsigned flags, unsigned least) {
    REQUIRE(count && whole && whole->type == CU_DEV_RESOURCE_TYPE_SM && least <= whole->sm.smCount);
    unsigned each = MAX(round_up(least, 2), SMALLEST_PART), available = whole->sm.smCount;
    *count = parts ? MIN(*count, available / each) : available / each;
    for (unsigned at = 0; parts && at < *count; at++)
        describe(&parts[at], CU_DEV_RESOURCE_TYPE_SM, each);
    return remainder ? describe(remainder, CU_DEV_RESOURCE_TYPE_SM, available - *count * each) : CUDA_SUCCESS;
}

API(cuDevResourceGenerateDesc)(CUdevResourceDesc *made, CUdevResource *resources, unsigned count) {
    REQUIRE(made && resources && count);
    unsigned multiprocessors = 0;
    while (count--)
        multiprocessors += resources[count].sm.smCount;
    handle_add(*made = zeroed(sizeof **made), HANDLE_RESOURCES);
    (*made)->multiprocessors = multiprocessors;
    return CUDA_SUCCESS;
}

API(cuGreenCtxCreate)(CUgreenCtx *created, CUdevResourceDesc resources, CUdevice device,
                      UNUSED unsigned flags) {
    REQUIRE(created && handle_is(resources, HANDLE_RESOURCES));
    CUcontext primary;
    TRY(sim_cuDevicePrimaryCtxRetain(&primary, device));
    CUcontext context = context_new(device);
    CUresult result = context_start(context, SWITCH(GREEN_CONTEXT_BYTES));
    if (result) {
        sim_cuDevicePrimaryCtxRelease_v2(device);
        return result;
    }
    context->owner = primary;
    context->green = *created = zeroed(sizeof **created);
    **created = (struct CUgreenCtx_st){context, resources->multiprocessors};
    handle_add(*created, HANDLE_GREEN);
    return CUDA_SUCCESS;
}

API(cuGreenCtxDestroy)(CUgreenCtx green) {
    if (!handle_is(green, HANDLE_GREEN))
        return CUDA_ERROR_INVALID_CONTEXT;
    CUcontext context = green->context;
    handle_remove(green);
    context->green = NULL;
    free(green);
    context_end(context);
    return sim_cuDevicePrimaryCtxRelease_v2(context->device);
}

API(cuCtxFromGreenCtx)(CUcontext *context, CUgreenCtx green) {
    CHECK_HANDLE(green, HANDLE_GREEN);
    return ANSWER(context, green->context);
}

API(cuGreenCtxStreamCreate)(CUstream *stream, CUgreenCtx green, unsigned flags, int priority) {
    CHECK_HANDLE(green, HANDLE_GREEN);
    REQUIRE(flags & CU_STREAM_NON_BLOCKING);
    return stream_create(stream, green->context, flags, priority);
}

API(cuStreamGetGreenCtx)(CUstream stream, CUgreenCtx *green) {
    return stream_find(&stream) ?: ANSWER(green, stream->context->green);
}

API(cuStreamGetCtx_v2)(CUstream stream, CUcontext *context, CUgreenCtx *green) {
    TRY(stream_find(&stream));
    OPTIONAL(context, stream->context->owner);
    OPTIONAL(green, stream->context->green);
    return CUDA_SUCCESS;
}
