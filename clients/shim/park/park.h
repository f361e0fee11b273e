/* The process's side of parking, as the link sees it. quota/wire.py has the protocol. */
#pragma once
#include "link/link.h"

/* On a thread of the program's, once the driver is initialised and before the process joins its job. */
void park_survey(void);

/* The link's handlers of the same names. */
void park_greeted(struct session *session);
void park_connected(const struct session *session);
void park_order(const struct wire_frame *frame);

void park_forget(void);
