#include "park/watch.h"

#include <stdio.h>
#include <string.h>

#include "core/capture.h"
#include "core/gpu.h"
#include "link/thread.h"
#include "park/gate.h"
#include "park/sleepers.h"
#include "park/slots.h"

enum {
    LONGEST_REST_MS = 100, /* between a call and arming the gate again: QUIET is at most so much late */
    HANG_TICK_MS = 250,
    HANG_MS = 10000,
    HANG_MS_PER_GIB = 4000, /* a tenth of the reported speed, or less */
    FIRST_SCAN_MS = 10,
    USUAL_SCAN_MS = 2000,
    LAST_SCAN_MS = 30000,
    SCAN_SHARE = 4000, /* scans take at most one part in so many of a core */
};

#define NEVER UINT64_MAX

struct report {
    struct wire_frame frame;
    char text[OBSTACLES_BYTES];
};

/* Guarded by the lock. */
static struct {
    uint64_t armed_ms, rest_until_ms; /* the gate is armed, or rests */
    bool is_quiet;
    uint64_t tick_ms;
    unsigned closings;
    uint64_t scan_ms, scan_pause_ms;
    struct report told;
} watch;

static uint64_t earlier(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

/* Each of these three returns when it wants its next turn. */

static uint64_t watch_calls(uint64_t now_ms) {
    if (park.quiet_ms == NEVER || !slots_count()) {
        watch.is_quiet = false;
        return NEVER;
    }
    if (park.stage > STAGE_LOCKING || park.is_locked)
        return NEVER;
    if (!watch.rest_until_ms && (gate_was_called() || park.starts_anew)) {
        watch.rest_until_ms = now_ms + earlier(park.quiet_ms / 10 + 1, LONGEST_REST_MS);
        watch.is_quiet = park.starts_anew = false;
    }
    if (watch.rest_until_ms > now_ms)
        return watch.rest_until_ms;
    if (watch.rest_until_ms) {
        gate_arm();
        watch.rest_until_ms = 0;
        watch.armed_ms = clock_ms() + 1;
    }
    if (watch.is_quiet || now_ms < watch.armed_ms + park.quiet_ms)
        return watch.is_quiet ? NEVER : watch.armed_ms + park.quiet_ms;
    /* A capture ends in a call, which is news. A caller may be one who only asks, and leaves none. */
    watch.is_quiet = !capture_underway() && !gate_has_callers();
    return watch.is_quiet || capture_underway() ? NEVER : now_ms + LONGEST_REST_MS;
}

static uint64_t hang_limit_ms(void) {
    uint64_t bytes = 0;
    for (CUdevice device = 0; device < gpus_count(); device++)
        bytes += gpu_if_open(device) ? gpu_if_open(device)->parked_bytes : 0;
    return HANG_MS + (bytes >> 20) * HANG_MS_PER_GIB / 1024;
}

static uint64_t watch_step(uint64_t now_ms) {
    if (!park.call || park.call_hangs)
        return NEVER;
    /* A long gap between two looks is time in which the process was stopped. */
    park.call_ms += park.call_ms ? earlier(now_ms - watch.tick_ms, 2 * HANG_TICK_MS) : 1;
    watch.tick_ms = now_ms;
    if (park.call_ms < hang_limit_ms())
        return now_ms + HANG_TICK_MS;
    park.call_hangs = true;
    park_explain(true, "the driver's %s has not returned in %u s", park.call,
                 (unsigned)(park.call_ms / 1000));
    if (!park.is_locked) { /* nothing has been taken from the job, and the driver may still serve it */
        gate_set(GATE_OPEN);
        park_become(STAGE_RUNNING);
    }
    return NEVER;
}

static uint64_t own_cpu_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

/* Most such calls were on their way as the gate closed, so the scans grow rarer. */
static uint64_t watch_sleepers(uint64_t now_ms) {
    if (park.stage < STAGE_LOCKED || park.stage > STAGE_PARKED || park.has_sleeper || park.is_stuck)
        return NEVER;
    if (watch.closings != park.closings) {
        watch.closings = park.closings;
        watch.scan_ms = now_ms + (watch.scan_pause_ms = FIRST_SCAN_MS);
    }
    if (now_ms < watch.scan_ms)
        return watch.scan_ms;
    pthread_mutex_unlock(&park.lock);
    uint64_t start_us = own_cpu_us();
    bool found = sleepers_exist();
    uint64_t fair_ms = earlier((own_cpu_us() - start_us) * SCAN_SHARE / 1000, LAST_SCAN_MS);
    pthread_mutex_lock(&park.lock);
    park.has_sleeper = found && park.is_locked && watch.closings == park.closings;
    watch.scan_pause_ms = earlier(2 * watch.scan_pause_ms, fair_ms > USUAL_SCAN_MS ? fair_ms : USUAL_SCAN_MS);
    return watch.scan_ms = now_ms + watch.scan_pause_ms;
}

static void compose(struct report *report) {
    uint64_t now_ms = clock_ms();
    bool is_wanted =
        park.stage != STAGE_RUNNING && park.stage != STAGE_LOST && (gate_has_waiters() || park.has_sleeper);
    bool is_quiet = watch.is_quiet && !is_wanted && !park.starts_anew && !gate_was_called();
    report->frame = (struct wire_frame){.kind = KIND_PARKING,
                                        .flags = (is_quiet ? FLAG_QUIET : 0) | (is_wanted ? FLAG_WANTED : 0) |
                                                 (park.has_failed ? FLAG_FAILED : 0),
                                        .size = is_quiet ? now_ms - watch.armed_ms : 0,
                                        .count = park.stage,
                                        .slab = park.order};
    for (CUdevice device = 0; device < gpus_count(); device++)
        report->frame.row += gpu_if_open(device) && gpu_if_open(device)->parked_bytes;
    if (park.has_reason || park.stage == STAGE_LOST)
        strcpy(report->text, park.reason);
    else
        obstacles_describe(report->text);
}

static void note_as_told(const struct report *report) {
    watch.told = *report;
    watch.told.frame.flags &= ~(uint32_t)FLAG_FAILED;
    if (park.has_reason)
        gate_announce(); /* for a report without it */
    park.owes_report = park.has_failed = park.has_reason = false;
}

void watch_introduce(struct session *session) {
    struct report report;
    compose(&report);
    report.frame.id = session->quiet_ms == NEVER ? SESSION_PROBE_ID : 0;
    if (frame_send(session->fd, &report.frame, report.text, strlen(report.text)))
        note_as_told(&report);
}

static void tell_broker(void) {
    /* An order is answered when its step is over, and only Unlock has no stage of its own. */
    bool is_unlocking = park.stage <= STAGE_LOCKING &&
                        (park.is_locked || (park.stage == STAGE_RUNNING && gate_state() != GATE_OPEN));
    if (!park.is_heard || (is_unlocking && !park.has_failed))
        return;
    struct report report;
    compose(&report);
    if ((park.owes_report || report.frame.flags != watch.told.frame.flags ||
         strcmp(report.text, watch.told.text) != 0) &&
        link_tell_text(&report.frame, report.text))
        note_as_told(&report);
}

static void *keep_watch(void *unused) {
    (void)unused;
    pthread_setname_np(pthread_self(), "gpuquota-watch");
    for (;;) {
        uint32_t seen = gate_news();
        pthread_mutex_lock(&park.lock);
        uint64_t next_ms = watch_sleepers(clock_ms()), now_ms = clock_ms();
        next_ms = earlier(next_ms, earlier(watch_calls(now_ms), watch_step(now_ms)));
        tell_broker();
        link_need(park.stage >= STAGE_LEAVING && park.stage <= STAGE_PARKED &&
                  (gate_has_waiters() || park.has_sleeper));
        pthread_mutex_unlock(&park.lock);
        if (next_ms > now_ms)
            gate_await_news(seen, next_ms == NEVER ? NEVER : next_ms - now_ms);
    }
    return NULL;
}

bool watch_start(void) {
    if (!park.has_watcher) {
        memset(&watch, 0, sizeof watch);
        park.starts_anew = true;
        park.has_watcher = thread_start(keep_watch, NULL);
    }
    return park.has_watcher;
}
