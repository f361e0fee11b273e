#include "hooks/reserve.h"

#include "core/charge.h"
#include "hooks/common.h"

void reserve_init(struct reserve *reserve, CUresult (*read)(struct reserve *, uint64_t *),
                  enum obstacle obstacle) {
    *reserve = (struct reserve){.read = read,
                                .obstacle = obstacle,
                                .turn = PTHREAD_MUTEX_INITIALIZER,
                                .lock = PTHREAD_MUTEX_INITIALIZER};
}

/* Sets `charged_bytes`, and the figures that tell the broker what kind of memory it is. */
static void describe(struct reserve *reserve, uint64_t bytes) {
    uint64_t delta = bytes - reserve->charged_bytes;
    reserve->charged_bytes = bytes;
    if (delta)
        obstacle_count(reserve->obstacle, (int64_t)delta);
    if (delta == 0 || reserve->kind == RESERVE_FIXED)
        return;
    if (reserve->kind == RESERVE_IMPORTED)
        account_note(reserve->gpu, imported, delta);
    else
        account_note(reserve->gpu, cached, delta);
    if (reserve->kind == RESERVE_MANAGED)
        account_note(reserve->gpu, unseen, delta);
}

static void settle(struct reserve *reserve, uint64_t paid_bytes, uint64_t bytes) {
    describe(reserve, bytes);
    if (reserve->kind == RESERVE_IMPORTED)
        return;
    if (bytes > paid_bytes)
        account_force(reserve->gpu, bytes - paid_bytes);
    else if (bytes < paid_bytes)
        refund_contextless(reserve->gpu, paid_bytes - bytes);
}

void reserve_settle(struct reserve *reserve, uint64_t bytes) {
    /* Growth during a turn is for that turn's thread to pay for, or to undo. */
    if (!reserve->growing || bytes < reserve->charged_bytes)
        settle(reserve, reserve->charged_bytes, bytes);
}

void reserve_follow(struct reserve *reserve) {
    uint64_t bytes;
    if (reserve->gpu && reserve->read(reserve, &bytes) == CUDA_SUCCESS)
        reserve_settle(reserve, bytes);
}

void reserve_begin(struct reserve *reserve, struct gpu *gpu) {
    account_settle(gpu, 0); /* now, or it would take growth that is not yet paid for as overhead */
    pthread_mutex_lock(&reserve->turn);
    pthread_mutex_lock(&reserve->lock);
    if (!reserve->gpu)
        reserve->gpu = gpu;
    reserve->growing = true;
    pthread_mutex_unlock(&reserve->lock);
}

uint64_t reserve_size(struct reserve *reserve) {
    pthread_mutex_lock(&reserve->lock);
    reserve_follow(reserve);
    uint64_t bytes = reserve->charged_bytes;
    pthread_mutex_unlock(&reserve->lock);
    return bytes;
}

static bool pay(struct reserve *reserve, uint64_t bytes, bool (*charge)(struct gpu *, uint64_t)) {
    if (bytes <= reserve->advance_bytes)
        return true;
    if (!charge(reserve->gpu, bytes - reserve->advance_bytes)) {
        account_await_also(reserve->advance_bytes);
        return false;
    }
    reserve->advance_bytes = bytes;
    return true;
}

bool reserve_advance(struct reserve *reserve, uint64_t bytes) {
    return pay(reserve, bytes, account_charge);
}

bool reserve_cover(struct reserve *reserve) {
    uint64_t bytes = 0;
    pthread_mutex_lock(&reserve->lock);
    reserve->read(reserve, &bytes);
    uint64_t growth_bytes = size_minus(bytes, reserve->charged_bytes);
    pthread_mutex_unlock(&reserve->lock);
    if (growth_bytes <= reserve->advance_bytes)
        return true;
    reserve->misjudged = true;
    return pay(reserve, growth_bytes, account_charge_taken);
}

void reserve_end(struct reserve *reserve) {
    pthread_mutex_lock(&reserve->lock);
    uint64_t bytes, paid_bytes = reserve->charged_bytes + reserve->advance_bytes;
    if (reserve->read(reserve, &bytes) != CUDA_SUCCESS)
        bytes = paid_bytes; /* the next reading corrects it */
    settle(reserve, paid_bytes, bytes);
    if (reserve->misjudged)
        gpu_measure_soon(reserve->gpu);
    reserve->misjudged = false;
    reserve->advance_bytes = 0;
    reserve->growing = false;
    pthread_mutex_unlock(&reserve->lock);
    pthread_mutex_unlock(&reserve->turn);
}
