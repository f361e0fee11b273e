#include "park/park.h"

#include <unistd.h>

#include "core/gpu.h"
#include "link/log.h"
#include "loader/driver.h"
#include "park/gate.h"
#include "park/sleepers.h"
#include "park/slots.h"
#include "park/steps.h"
#include "park/watch.h"

void park_survey(void) {
    bool has_layers = driver_inner_path() || (slots_count() && driver_has_twin());
    obstacle_count(OBSTACLE_LAYERS, has_layers);
    obstacle_count(OBSTACLE_UNGATED, !slots_count() && !has_layers);
    if (!slots_count())
        return;
    obstacle_count(OBSTACLE_WSL, access("/dev/dxg", F_OK) == 0);
    obstacle_count(OBSTACLE_HIDDEN_THREADS, !sleepers_can_be_seen());
    steps_check_driver();
}

void park_greeted(struct session *session) {
    pthread_mutex_lock(&park.lock);
    park.order = 0;
    park.quiet_ms = session->quiet_ms;
    park.is_introduced = (park.quiet_ms != UINT64_MAX || park.stage != STAGE_RUNNING) && watch_start();
    if (park.is_introduced)
        watch_introduce(session);
    pthread_mutex_unlock(&park.lock);
}

void park_connected(const struct session *session) {
    pthread_mutex_lock(&park.lock);
    bool is_away = park.stage == STAGE_LEAVING || park.stage == STAGE_PARKED;
    park.is_heard = session && park.is_introduced && !session->has_refused_probe;
    if (!session) {
        park.goes_on_alone = true;
        if (park.stage == STAGE_LOCKING || (park.stage == STAGE_LOCKED && !park.is_stuck))
            park_become(STAGE_RUNNING);
    }
    if (park.has_watcher)
        park_announce();
    pthread_mutex_unlock(&park.lock);
    if (session && session->has_refused_probe && is_away)
        log_say("this job is parked, and the broker that now runs is too old to wake it.\n"
                "          Its CUDA calls wait until that broker is upgraded and restarted.");
}

static void begin_lock(void) {
    if (park.call_hangs) {
        park_explain(false, "the driver hangs in an earlier step");
    } else if (!park.has_watcher || !steps_start()) {
        park_explain(false, "it cannot start another thread");
    } else {
        park.locks++;
        park.stage = STAGE_LOCKING;
    }
}

static void begin_checkpoint(void) {
    for (CUdevice device = 0; device < gpus_count(); device++) {
        struct gpu *gpu = gpu_if_open(device);
        if (gpu)
            gpu->parked_bytes = gpu->noted_bytes;
    }
    park.stage = STAGE_LEAVING;
}

static void begin_restore(uint64_t proved_ms) {
    park.proved_ms = proved_ms;
    park.stage = STAGE_RETURNING;
}

void park_order(const struct wire_frame *frame) {
    pthread_mutex_lock(&park.lock);
    enum wire_stage before = park.stage;
    bool is_locked = before == STAGE_LOCKED && !park.is_stuck;
    struct gpu *gpu = gpu_of_uuid(frame->gpu);
    if (frame->count == STEP_NOTE && gpu)
        gpu->noted_bytes = frame->size;
    else if (frame->count == STEP_LOCK && before == STAGE_RUNNING)
        begin_lock();
    else if (frame->count == STEP_CHECKPOINT && is_locked)
        begin_checkpoint();
    else if (frame->count == STEP_RESTORE && before == STAGE_PARKED)
        begin_restore(frame->size);
    else if (frame->count == STEP_UNLOCK && (before == STAGE_LOCKING || is_locked))
        park.stage = STAGE_RUNNING;
    park.order = frame->slab;
    if (park.stage != before)
        park.goes_on_alone = false;
    if (frame->count != STEP_NOTE && (park.stage == before || park.stage == STAGE_RUNNING))
        park.owes_report = true;
    park_announce();
    pthread_mutex_unlock(&park.lock);
}

void park_forget(void) {
    park_reset();
    gate_forget();
    obstacles_forget();
}
