/* Under --hold, the job's own ballast may be why the driver has no memory for a call. Ballast shrinks before
 * each grant, but some calls have no size to be granted, and others take more than theirs.
 *
 *     result = WITH_ROOM(gpu, the driver's call);  charge what has a size;  room_end();
 *
 * The call is repeated while the ballast leaves more and more of the card free, so it must have no effect
 * when it fails. Without ballast it is made once, and no message is sent. */
#pragma once
#include "core/gpu.h"

/* For a call that may take memory wherever the process has a context. */
#define ANY_GPU NULL

#define WITH_ROOM(gpu, call)                                                                                 \
    ({                                                                                                       \
        CUresult room_result;                                                                                \
        bool room_is_all = false;                                                                            \
        while ((room_result = (call)) == CUDA_ERROR_OUT_OF_MEMORY && room_widen(gpu, &room_is_all)) {        \
        }                                                                                                    \
        room_result;                                                                                         \
    })

/* Both steps, for a call that leaves nothing to charge. */
#define IN_ROOM(gpu, call)                                                                                   \
    ({                                                                                                       \
        CUresult room_outcome = WITH_ROOM(gpu, call);                                                        \
        room_end();                                                                                          \
        room_outcome;                                                                                        \
    })

/* True if another try is worth it. Sets `is_all` once the ballast has nothing more to give. */
bool room_widen(struct gpu *gpu, bool *is_all);

extern _Atomic unsigned rooms_open;
void room_give_up(void);

/* If this thread has room: has what it took measured, and waits for the ballast to take the rest back.
 * That runs the keepers' `refresh`, so hold no lock that those take. */
static inline void room_end(void) {
    if (__builtin_expect(atomic_load_explicit(&rooms_open, memory_order_relaxed), 0))
        room_give_up();
}
