#include "park/state.h"

#include <stdarg.h>
#include <stdio.h>

#include "park/gate.h"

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
    park.has_reason = true;
    park.has_failed = is_failure;
    park_announce();
}

void park_reset(void) {
    park = (struct park)FRESH;
}
