#include "memory/unanswered.h"

#include <stdlib.h>

#include "core/chore.h"
#include "core/keeper.h"

struct debt {
    struct debt *next;
    struct gpu *gpu;
    struct wire_frame frame;
};

static struct debt *_Atomic debts;

static void push(struct debt *debt) {
    debt->next = debts;
    while (!atomic_compare_exchange_weak(&debts, &debt->next, debt))
        continue;
}

static bool send_again(void) {
    for (struct debt *debt = atomic_exchange(&debts, NULL), *next; debt; debt = next) {
        next = debt->next;
        struct wire_frame frame = debt->frame;
        if (link_is_answering() && (gpu_ask(debt->gpu, &frame, NULL, NEED_NOT) || frame.kind))
            free(debt);
        else
            push(debt);
    }
    return debts != NULL;
}

static struct chore chore = {.step = send_again, .delay_ms = 250, .may_hang = true};

void unanswered_add(struct gpu *gpu, const struct wire_frame *frame) {
    struct debt *debt = malloc(sizeof *debt);
    if (!debt)
        return; /* the slab then stays until the process ends */
    *debt = (struct debt){.gpu = gpu, .frame = *frame};
    push(debt);
    chore_start(&chore);
}

static void forget_debts(void) {
    debts = NULL;
}

KEEPER(.forked = forget_debts)
