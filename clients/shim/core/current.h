/* The context that a call acts on. One that the shim has not seen yet is adopted. */
#pragma once
#include "core/context.h"

/* The calling thread's context. With none, or before cuInit, a hook returns the failure it gets here. */
CUresult context_current(struct context **context);
CUresult context_of_handle(CUcontext handle, struct context **context);
CUresult context_of_stream(CUstream stream, struct context **context);
