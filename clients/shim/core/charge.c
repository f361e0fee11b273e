#include "core/charge.h"

#include "core/keeper.h"
#include "core/row.h"
#include "park/gate.h"

/* An OK can be overtaken by a take-back or by a new broker, but not again and again. */
enum { MAX_ASKS = 64 };

/* More than one load of code usually takes. */
#define AMPLE_BYTES (UINT64_C(512) << 20)

/* Memory beyond the request was never promised, so it is not worth a long wait for a broker. */
static enum need need_for(struct gpu *gpu, uint64_t used_bytes) {
    struct standing standing = account_standing(gpu);
    return standing.fixed_bytes + used_bytes > standing.request_bytes ? NEED_BRIEFLY : NEED_FULLY;
}

static _Thread_local bool is_hushed;

void account_hush(bool hushed) {
    is_hushed = hushed;
}

/* The thread's latest charge, if the broker has told it to wait. */
static _Thread_local struct {
    struct gpu *gpu;
    uint64_t bytes;
} postponed;

/* Charges, and asks until the grant covers that. If denied, `keep` says whether the charge stands. */
static bool ask(struct gpu *gpu, uint64_t bytes, uint32_t flags, bool keep) {
    pthread_mutex_lock(&gpu->asking);
    spin_lock(&gpu->lock);
    gpu->asked_bytes = bytes;
    set_used(gpu, LOAD(gpu->own.used) + bytes);
    bool granted = confirm(gpu, 0), allowed = true;
    for (int asks = 0; !granted && allowed && asks < MAX_ASKS; asks++) {
        struct wire_frame frame = {.kind = KIND_CREDIT,
                                   .flags = flags | (is_hushed ? FLAG_QUIET : 0) | (keep ? 0 : FLAG_PATIENT),
                                   .size = LOAD(gpu->own.used),
                                   .count = bytes};
        spin_unlock(&gpu->lock);
        allowed = gpu_ask(gpu, &frame, NULL, flags & FLAG_QUIET ? NEED_NOT : need_for(gpu, frame.size));
        postponed.gpu = frame.kind == KIND_DENIED && frame.flags & FLAG_PATIENT ? gpu : NULL;
        postponed.bytes = bytes;
        spin_lock(&gpu->lock);
        granted = allowed && confirm(gpu, 0);
    }
    gpu->asked_bytes = 0;
    if (!granted && !keep)
        set_used(gpu, LOAD(gpu->own.used) - bytes);
    spin_unlock(&gpu->lock);
    pthread_mutex_unlock(&gpu->asking);
    return granted;
}

void account_settle(struct gpu *gpu, uint64_t bytes) {
    if (!gpu_is_stale(gpu))
        return;
    uint64_t margin_bytes = (bytes > AMPLE_BYTES ? bytes : AMPLE_BYTES) + gpu_unmeasured_bytes(gpu);
    if (bytes > MAX_CHARGE_BYTES || !account_has_credit(gpu, bytes + margin_bytes))
        gpu_measure(gpu);
    else if (!LOAD(gpu->overtaken))
        gpu->overtaken = true;
}

static bool charge_quietly(struct gpu *gpu, uint64_t bytes) {
    /* With no broker, another thread may be asking for hours. */
    return account_spend(gpu, bytes) ||
           (bytes <= MAX_CHARGE_BYTES && link_is_answering() && ask(gpu, bytes, FLAG_QUIET, false));
}

bool account_try_charge(struct gpu *gpu, uint64_t bytes) {
    account_settle(gpu, bytes);
    return charge_quietly(gpu, bytes);
}

bool account_charge(struct gpu *gpu, uint64_t bytes) {
    account_settle(gpu, bytes);
    return account_charge_taken(gpu, bytes);
}

bool account_charge_taken(struct gpu *gpu, uint64_t bytes) {
    if (charge_quietly(gpu, bytes))
        return true;
    keepers_refresh(gpu);
    keepers_trim(gpu);
    if (bytes > MAX_CHARGE_BYTES)
        bytes = MAX_CHARGE_BYTES; /* to be denied and explained like any other size */
    return account_spend(gpu, bytes) || ask(gpu, bytes, 0, false);
}

bool account_is_to_wait(void) {
    return postponed.gpu;
}

void account_await_also(uint64_t bytes) {
    postponed.bytes += bytes;
}

void account_await_nothing(void) {
    postponed.gpu = NULL;
}

bool account_await(void) {
    struct gpu *gpu = postponed.gpu;
    struct wire_frame frame = {.kind = KIND_AWAIT, .count = postponed.bytes};
    account_await_nothing();
    return gpu && gpu_ask(gpu, &frame, NULL, NEED_FULLY);
}

bool account_await_aside(void) {
    /* A job that spills goes on to the driver after a denial. */
    if (!postponed.gpu || postponed.gpu->spills || !gate_step_aside())
        return account_await();
    bool may_go_on = account_await();
    return gate_come_back(may_go_on) && may_go_on;
}

void account_force(struct gpu *gpu, uint64_t bytes) {
    if (account_spend(gpu, bytes))
        return;
    if (!link_is_answering()) {
        spin_lock(&gpu->lock);
        set_used(gpu, LOAD(gpu->own.used) + bytes);
        spin_unlock(&gpu->lock);
    } else if (!ask(gpu, bytes, FLAG_QUIET, true)) {
        gpu_measure_soon(gpu); /* what the broker will not grant, it still counts once it has seen it */
    }
}
