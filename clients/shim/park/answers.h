/* What the shim can say for a locked driver, so that asking after memory does not wake a job.
 *
 * A runtime makes a context current on its way to such a question. That is only noted, and is done for real
 * at the thread's first call after the wake. */
#pragma once
#include <cuda.h>
#include <stdint.h>

#define UNANSWERED CUDA_ERROR_UNKNOWN /* the driver must be asked */

/* Takes the call's arguments, and gives its result. */
typedef CUresult answer(const uint64_t *arguments);

answer answer_init, answer_device_count, answer_device, answer_primary_state, answer_total_memory,
    answer_memory_info, answer_current_context, answer_context_device, answer_given_context_device,
    answer_set_context, answer_push_context, answer_pop_context, answer_is_capturing;

/* Asks the driver for what the answers need, while no call can pass the gate. */
void answers_prepare(void);

/* With the gate held: before each call that comes to the trap, and after one that may change the context. */
void answers_catch_up(void);
void answers_note_context(void);
