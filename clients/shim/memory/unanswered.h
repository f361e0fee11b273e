/* Slabs that the broker may still keep for this process, because a request about them got no answer. */
#pragma once
#include "core/gpu.h"

/* Sends `frame`, a RETURN, in the background until some broker answers it. */
void unanswered_add(struct gpu *gpu, const struct wire_frame *frame);
