/* The broker's requests to give memory back. */
#pragma once
#include "wire.h"

/* Takes a TRIM or a PRESSURE, and has it carried out in the background. */
void demand_arrived(const struct wire_frame *frame);
