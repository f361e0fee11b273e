/* What becomes of a call that comes to the gate's trap. */
#pragma once

/* Once the slots are installed. */
void calls_begin(void);
