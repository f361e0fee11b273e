#include "park/state.h"

#include <stdarg.h>
#include <stdio.h>

#include "link/clock.h"
#include "park/gate.h"

enum { REASON_MS = 1000 }; /* after which a passing reason no longer keeps the job from being parked */

#define FRESH {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER, .quiet_ms = UINT64_MAX}

struct park park = FRESH;

void park_announce(void) {
    pthread_cond_broadcast(&park.changed);
    gate_announce();
}

void park_become(enum wire_stage stage) {
    park.stage = stage;
    park.owes_report = true;
    park_announce();
}

void park_explain(bool is_failure, const char *format, ...) {
    if (park.has_failed) /* the first failure is the one to tell */
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(park.reason, sizeof park.reason, format, arguments);
    va_end(arguments);
    park.reason_until_ms = clock_ms() + REASON_MS;
    park.has_failed = is_failure;
    park_announce();
}

void park_reset(void) {
    park = (struct park)FRESH;
}
