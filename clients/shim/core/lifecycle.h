#pragma once
#include "core/context.h"

/* Admits and records a context that the shim did not see being made. */
CUresult context_adopt(CUcontext handle, struct context **context);
