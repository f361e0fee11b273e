/* Notices Ctrl-C during a long wait. A handler such as Python's only sets a flag, which nobody looks at
 * until the CUDA call returns; and EINTR would not do, as a timer's signal gives that too. So for the
 * length of the wait a handler of ours stands before the program's. */
#pragma once
#include <stdbool.h>

struct interrupt_watch {
    bool begun;
    unsigned seen;
};

/* Whether SIGINT has come since the first call with this watch, which starts zeroed. */
bool interrupt_came(struct interrupt_watch *watch);
void interrupt_pass_over(struct interrupt_watch *watch); /* those that have come so far */
void interrupt_unwatch(struct interrupt_watch *watch);
void interrupts_forget(void);
