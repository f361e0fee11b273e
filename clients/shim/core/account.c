#include "core/account.h"

#include "core/keeper.h"

/* An OK can be overtaken by a take-back or by a new broker, but not again and again. */
enum { MAX_ASKS = 64 };

/* No card comes near this, and sums of such sizes do not wrap. */
#define MAX_CHARGE_BYTES (UINT64_C(1) << 56)

/* More than one load of code usually takes. */
#define AMPLE_BYTES (UINT64_C(512) << 20)

#define LOAD(figure) atomic_load_explicit(&(figure), memory_order_relaxed)
#define STORE(figure, value) atomic_store_explicit(&(figure), value, memory_order_relaxed)

/* These three need the lock. */

static inline void set_used(struct gpu *gpu, uint64_t used_bytes) {
    STORE(gpu->own.used, used_bytes);
    STORE(gpu->row->changes, LOAD(gpu->row->changes) + 1);
    atomic_store_explicit(&gpu->row->used, used_bytes, memory_order_release);
}

static bool covers(struct gpu *gpu, uint64_t bytes) {
    return !gpu->moving && LOAD(gpu->own.used) - gpu->asked_bytes + bytes <= LOAD(gpu->row->granted);
}

/* For bytes that `used` already includes. The exchange is the fence that wire.py asks for. */
static inline bool confirm(struct gpu *gpu, uint64_t pending_bytes) {
    uint64_t spent_bytes = LOAD(gpu->own.used) - pending_bytes;
    atomic_exchange(&gpu->row->used, LOAD(gpu->own.used));
    if (gpu->moving || spent_bytes > atomic_load(&gpu->row->granted))
        return false;
    if (spent_bytes > LOAD(gpu->own.peak)) {
        STORE(gpu->own.peak, spent_bytes);
        STORE(gpu->row->peak, spent_bytes);
    }
    return true;
}

bool account_spend(struct gpu *gpu, uint64_t bytes) {
    spin_lock(&gpu->lock);
    bool spent = bytes <= MAX_CHARGE_BYTES && covers(gpu, bytes);
    if (spent) {
        set_used(gpu, LOAD(gpu->own.used) + bytes);
        if (!(spent = confirm(gpu, gpu->asked_bytes)))
            set_used(gpu, LOAD(gpu->own.used) - bytes);
    }
    spin_unlock(&gpu->lock);
    return spent;
}

void account_refund(struct gpu *gpu, uint64_t bytes) {
    spin_lock(&gpu->lock);
    set_used(gpu, LOAD(gpu->own.used) - bytes);
    spin_unlock(&gpu->lock);
}

void account_refund_idle(struct gpu *gpu, uint64_t bytes) {
    spin_lock(&gpu->lock);
    STORE(gpu->own.idle, LOAD(gpu->own.idle) - bytes);
    STORE(gpu->row->idle, LOAD(gpu->own.idle));
    set_used(gpu, LOAD(gpu->own.used) - bytes);
    spin_unlock(&gpu->lock);
}

bool account_has_credit(struct gpu *gpu, uint64_t bytes) {
    /* Only a hint, so it reads without the lock, which every thread would have to write. */
    return LOAD(gpu->own.used) + bytes <= LOAD(gpu->row->granted);
}

/* Memory beyond the request was never promised, so it is not worth a long wait for a broker. */
static enum need need_for(struct gpu *gpu, uint64_t used_bytes) {
    struct standing standing = account_standing(gpu);
    return standing.fixed_bytes + used_bytes > standing.request_bytes ? NEED_BRIEFLY : NEED_FULLY;
}

static _Thread_local bool is_hushed;

void account_hush(bool hushed) {
    is_hushed = hushed;
}

/* Charges, and asks until the grant covers that. If denied, `keep` says whether the charge stands. */
static bool ask(struct gpu *gpu, uint64_t bytes, uint32_t flags, bool keep) {
    pthread_mutex_lock(&gpu->asking);
    spin_lock(&gpu->lock);
    gpu->asked_bytes = bytes;
    set_used(gpu, LOAD(gpu->own.used) + bytes);
    bool granted = confirm(gpu, 0), allowed = true;
    for (int asks = 0; !granted && allowed && asks < MAX_ASKS; asks++) {
        struct wire_frame frame = {.kind = KIND_CREDIT,
                                   .flags = flags | (is_hushed ? FLAG_QUIET : 0),
                                   .size = LOAD(gpu->own.used),
                                   .count = bytes};
        spin_unlock(&gpu->lock);
        allowed = gpu_ask(gpu, &frame, NULL, flags & FLAG_QUIET ? NEED_NOT : need_for(gpu, frame.size));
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

static _Atomic uint64_t *figure_at(struct wire_row *row, size_t offset) {
    return (_Atomic uint64_t *)((char *)row + offset);
}

void account_add(struct gpu *gpu, size_t offset, uint64_t delta) {
    spin_lock(&gpu->lock);
    uint64_t value = LOAD(*figure_at(&gpu->own, offset)) + delta;
    STORE(*figure_at(&gpu->own, offset), value);
    STORE(*figure_at(gpu->row, offset), value);
    spin_unlock(&gpu->lock);
}

void account_note_unused(struct gpu *gpu, uint64_t stranded_delta, uint64_t idle_delta) {
    spin_lock(&gpu->lock);
    STORE(gpu->own.stranded, LOAD(gpu->own.stranded) + stranded_delta);
    STORE(gpu->row->stranded, LOAD(gpu->own.stranded));
    STORE(gpu->own.idle, LOAD(gpu->own.idle) + idle_delta);
    STORE(gpu->row->idle, LOAD(gpu->own.idle));
    spin_unlock(&gpu->lock);
}

struct standing account_standing(struct gpu *gpu) {
    spin_lock(&gpu->lock);
    struct standing standing = standing_of(gpu->page, gpu->row);
    spin_unlock(&gpu->lock);
    return standing;
}

uint64_t account_freeze(struct gpu *gpu) {
    spin_lock(&gpu->lock);
    gpu->moving = true;
    uint64_t used_bytes = LOAD(gpu->own.used) - gpu->asked_bytes;
    spin_unlock(&gpu->lock);
    return used_bytes;
}

void account_move(struct gpu *gpu, struct wire_page *page, uint32_t row) {
    spin_lock(&gpu->lock);
    if (page) {
        gpu->page = page;
        gpu->row = &page->rows[row];
        for (size_t at = offsetof(struct wire_row, peak); at < sizeof *gpu->row; at += sizeof(uint64_t))
            if (at != offsetof(struct wire_row, changes))
                STORE(*figure_at(gpu->row, at), LOAD(*figure_at(&gpu->own, at)));
        set_used(gpu, LOAD(gpu->own.used));
    }
    gpu->moving = false;
    spin_unlock(&gpu->lock);
}
