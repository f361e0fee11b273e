#include "park/postponed.h"

#include <stdatomic.h>
#include <stdlib.h>

struct call {
    struct call *next;
    int (*function)(uint64_t, uint64_t, uint64_t);
    uint64_t arguments[3];
};

static struct call *_Atomic latest;

bool postponed_add(void *function, const uint64_t *arguments) {
    struct call *call = malloc(sizeof *call);
    if (!call)
        return false;
    *call = (struct call){latest, function, {arguments[0], arguments[1], arguments[2]}};
    while (!atomic_compare_exchange_weak(&latest, &call->next, call))
        ;
    return true;
}

bool postponed_run(void) {
    if (!latest)
        return false;
    struct call *first = NULL, *next;
    for (struct call *call = atomic_exchange(&latest, NULL); call; call = next) {
        next = call->next;
        call->next = first;
        first = call;
    }
    for (struct call *call = first; call; call = next) {
        next = call->next;
        call->function(call->arguments[0], call->arguments[1], call->arguments[2]);
        free(call);
    }
    return true;
}
