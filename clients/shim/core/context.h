/* The process's contexts. A green context counts as its primary, which owns its memory. */
#pragma once
#include "core/gpu.h"

enum { MAX_CONTEXTS = 1024 };

/* Never freed, but used again for a later context: keep no pointer past a keeper's `context_ended`. */
struct context {
    CUcontext _Atomic handle;
    struct gpu *_Atomic gpu;
    unsigned index;               /* below MAX_CONTEXTS */
    bool adopted;                 /* made out of the shim's sight, so it may end that way too */
    _Atomic bool ending;          /* the driver is being asked to end it */
    _Atomic unsigned attachments; /* by cuCtxAttach */
    CUgreenCtx _Atomic green;     /* if set, the record only leads to `primary` */
    struct context *_Atomic primary;
};

/* The context that owns this one's memory. */
static inline struct context *context_owner(struct context *context) {
    return context->green ? context->primary : context;
}

struct context *context_at(unsigned index);
unsigned contexts_bound(void); /* no context has this index, or a higher one */

/* Makes `context` current for the shim's own calls, until context_leave is given what this returned. */
bool context_enter(struct context *context);
void context_leave(bool entered);

/* For the hooks that make and end contexts. */
struct context *context_find(CUcontext handle); /* a green context's own record, not its owner's */
struct context *context_add(CUcontext handle, struct context details);
void context_remove(struct context *context);
void contexts_forget(void);
