/* Who is shown a share in place of the card. */
#pragma once
#include <stdbool.h>

/* True in a job that someone asked for. A login script caps every program, monitors too, so under its default
 * alone this is false until the process uses a GPU. Never contacts the broker. */
bool audience_sees_a_share(void);
