#include "core/current.h"

#include "core/lifecycle.h"
#include "loader/driver.h"

DRIVER_FUNCTION(cuCtxGetCurrent);
DRIVER_FUNCTION(cuStreamGetCtx);

CUresult context_of_handle(CUcontext handle, struct context **context) {
    struct context *found = context_find(handle);
    if (!found)
        return handle ? context_adopt(handle, context) : CUDA_ERROR_INVALID_CONTEXT;
    *context = context_owner(found);
    return CUDA_SUCCESS;
}

CUresult context_current(struct context **context) {
    CUcontext handle;
    CUresult result = REAL(cuCtxGetCurrent)(&handle);
    return result == CUDA_SUCCESS ? context_of_handle(handle, context) : result;
}

CUresult context_of_stream(CUstream stream, struct context **context) {
    if (!stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD)
        return context_current(context);
    CUcontext handle;
    CUresult result = REAL(cuStreamGetCtx)(stream, &handle);
    return result == CUDA_SUCCESS ? context_of_handle(handle, context) : result;
}
