/* Reads a job's standing from a process that need not use CUDA. Needs no thread and no set-up. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* The total and free bytes that cuMemGetInfo reports in this job, for the GPU with this UUID. Only the
 * first call for a GPU sends a message. False if the broker cannot say; the user has been told why. */
bool observer_standing(const uint8_t uuid[16], uint64_t *total_bytes, uint64_t *free_bytes);
