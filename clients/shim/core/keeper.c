#include "core/keeper.h"

#include "core/capture.h"

/* Written only by constructors. */
static struct keeper *keepers;

#define EACH_KEEPER_WITH(member)                                                                             \
    for (struct keeper *keeper = keepers; keeper; keeper = keeper->next)                                     \
        if (keeper->member)

void keepers_add(struct keeper *keeper) {
    keeper->next = keepers;
    keepers = keeper;
}

void keepers_trim(struct gpu *gpu) {
    CUstreamCaptureMode mode = capture_relax();
    EACH_KEEPER_WITH(trim) keeper->trim(gpu);
    capture_restore(mode);
}

bool keepers_refresh(struct gpu *gpu) {
    bool again = false;
    CUstreamCaptureMode mode = capture_relax();
    EACH_KEEPER_WITH(refresh) again |= keeper->refresh(gpu);
    capture_restore(mode);
    return again;
}

void keepers_context_ending(struct context *context) {
    CUstreamCaptureMode mode = capture_relax();
    EACH_KEEPER_WITH(context_ending) keeper->context_ending(context);
    capture_restore(mode);
}

void keepers_context_ended(struct context *context) {
    CUstreamCaptureMode mode = capture_relax();
    EACH_KEEPER_WITH(context_ended) keeper->context_ended(context);
    capture_restore(mode);
}

bool keepers_free(CUdeviceptr address, CUresult (*release)(CUdeviceptr), CUresult *result) {
    bool freed = false;
    EACH_KEEPER_WITH(free) freed = freed || keeper->free(address, release, result);
    return freed;
}

void keepers_reconnected(void) {
    EACH_KEEPER_WITH(reconnected) keeper->reconnected();
}

void keepers_forked(void) {
    EACH_KEEPER_WITH(forked) keeper->forked();
}
