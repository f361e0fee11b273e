/* Reads a job's page from a process that need not use CUDA. Needs no thread and no set-up. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "wire.h"

/* The job's page, and this observer's row for the GPU with this UUID. Both stay mapped. Only the first call
 * for a GPU sends a message. False if the broker cannot say; the user has been told why. */
bool observer_find(const uint8_t uuid[16], struct wire_page **page, struct wire_row **row);
