/* Stream capture, which the shim's own driver calls must never invalidate. */
#pragma once
#include <cuda.h>
#include <stdbool.h>

/* Allows this thread the calls that a capture forbids, until capture_restore is given the result. */
CUstreamCaptureMode capture_relax(void);
void capture_restore(CUstreamCaptureMode mode);

/* Whether any stream of the process is capturing. */
bool capture_underway(void);

/* Waits for all of the current context's work, which no mode allows during a capture. So then it does
 * nothing, and gives CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED. */
CUresult capture_safe_synchronize(void);

/* Keeps captures from beginning until capture_allow. False, with nothing to undo, if one is underway. */
bool capture_hold_off(void);
void capture_allow(void);

/* For the hooks that begin and end captures. Counting one in waits for those who hold it off. */
void capture_count_in(void);
void capture_count_out(void);
void capture_forget_counts(void);
