#include "core/account.h"

#include "core/row.h"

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
        for (size_t at = offsetof(struct wire_row, peak); at < offsetof(struct wire_row, pid);
             at += sizeof(uint64_t))
            if (at != offsetof(struct wire_row, changes))
                STORE(*figure_at(gpu->row, at), LOAD(*figure_at(&gpu->own, at)));
        set_used(gpu, LOAD(gpu->own.used));
    }
    gpu->moving = false;
    spin_unlock(&gpu->lock);
}
