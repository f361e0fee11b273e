/* A keeper is a part of the shim that holds memory or records of it, and so must hear of these events.
 * Any member may be NULL. All run with no lock of the core held, and all but the last three in relaxed
 * capture mode. `trim` and `refresh` may run on any thread, with any context or none current. */
#pragma once
#include "core/context.h"

struct keeper {
    /* Give back what is held but unused: before a denial, and when the broker asks. */
    void (*trim)(struct gpu *gpu);
    /* Bring the account up to date, giving nothing back: before cuMemGetInfo and each measurement, and
     * after gpus_poll. True asks for another call in 50 ms. */
    bool (*refresh)(struct gpu *gpu);
    /* The driver is about to end this context, which still works. */
    void (*context_ending)(struct context *context);
    /* The driver has ended it and freed its memory. A measurement follows. */
    void (*context_ended)(struct context *context);
    /* cuMemFree of an address that is no block. If it is this keeper's: free it with `release`, set
     * `result` and return true. */
    bool (*free)(CUdeviceptr address, CUresult (*release)(CUdeviceptr), CUresult *result);
    /* There is a new session, which may be with a new broker. On the service thread: must not block. */
    void (*reconnected)(void);
    /* In a forked child, which has one thread and none of the parent's memory: forget all, reset locks. */
    void (*forked)(void);
    struct keeper *next;
};

/* At file scope: KEEPER(.trim = trim_pools, .forked = forget_pools) */
#define KEEPER(...)                                                                                          \
    __attribute__((constructor)) static void register_keeper(void) {                                         \
        static struct keeper keeper = {__VA_ARGS__};                                                         \
        keepers_add(&keeper);                                                                                \
    }
void keepers_add(struct keeper *keeper);

void keepers_trim(struct gpu *gpu);
bool keepers_refresh(struct gpu *gpu);
void keepers_context_ending(struct context *context);
void keepers_context_ended(struct context *context);
bool keepers_free(CUdeviceptr address, CUresult (*release)(CUdeviceptr), CUresult *result);
void keepers_reconnected(void);
void keepers_forked(void);
