#include "core/room.h"

#include <string.h>

#include "core/keeper.h"

/* A neighbour can take whatever is left free, so room starts small and doubles, up to more than any card. */
#define FIRST_BYTES (UINT64_C(16) << 20)
enum { MAX_STEPS = 20 };

_Atomic unsigned rooms_open;
static _Thread_local uint8_t own_steps[WIRE_MAX_GPUS];

/* The broker is told the sum over all threads, so they take turns. Never held across a driver call. */
static pthread_mutex_t telling = PTHREAD_MUTEX_INITIALIZER;
static uint64_t total_bytes[WIRE_MAX_GPUS];

static uint64_t bytes_after(unsigned steps) {
    return steps ? FIRST_BYTES << (steps - 1) : 0;
}

/* True if the ballast has more to give. With no broker it has none: it ends with the broker. */
static bool set_steps(struct gpu *gpu, unsigned steps) {
    uint8_t *own = &own_steps[gpu->device];
    rooms_open += (steps != 0) - (*own != 0);
    pthread_mutex_lock(&telling);
    total_bytes[gpu->device] += bytes_after(steps) - bytes_after(*own);
    struct wire_frame frame = {.kind = KIND_ROOM, .flags = FLAG_QUIET, .size = total_bytes[gpu->device]};
    bool has_more = gpu_ask(gpu, &frame, NULL, NEED_NOT);
    pthread_mutex_unlock(&telling);
    *own = (uint8_t)steps;
    return has_more;
}

bool room_widen(struct gpu *only, bool *is_all) {
    if (*is_all)
        return false;
    bool asked = false, has_more = false;
    for (CUdevice device = 0; device < gpus_count(); device++) {
        struct gpu *gpu = gpu_if_open(device);
        if (gpu && gpu->has_ballast && (only ? gpu == only : gpu->contexts) &&
            own_steps[device] < MAX_STEPS) {
            has_more |= set_steps(gpu, own_steps[device] + 1U);
            asked = true;
        }
    }
    *is_all = !has_more;
    return asked;
}

void room_give_up(void) {
    for (CUdevice device = 0; device < gpus_count(); device++)
        if (own_steps[device]) {
            struct gpu *gpu = gpu_if_open(device);
            gpu_measure(gpu);
            set_steps(gpu, 0);
        }
}

static void forget_rooms(void) {
    rooms_open = 0;
    memset(own_steps, 0, sizeof own_steps);
    memset(total_bytes, 0, sizeof total_bytes);
    pthread_mutex_init(&telling, NULL);
}

KEEPER(.forked = forget_rooms)
