#include "spill/places.h"

#include <stdlib.h>
#include <string.h>

#include "core/chore.h"
#include "core/keeper.h"
#include "link/log.h"
#include "loader/driver.h"

DRIVER_FUNCTION(cuDeviceCanAccessPeer);
DRIVER_FUNCTION_AS(cuDeviceGetUuid, CUuuid *, CUdevice);

/* Held across each message, so that the broker hears a place's totals in their order. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct place *places[WIRE_MAX_GPUS];
static _Atomic bool any_places, broker_is_new;

static bool report_all(void);
static struct chore reporting = {.step = report_all, .delay_ms = 100};

static bool push(struct place **list, struct place details) {
    struct place *place = malloc(sizeof *place);
    if (place) {
        details.next = *list;
        *list = memcpy(place, &details, sizeof details);
    }
    return place;
}

static struct place *find_places(struct gpu *home) {
    struct place *list = NULL;
    if (home->spills & FLAG_SPILL_HOST)
        push(&list, (struct place){.home = home, .device = ON_HOST});
    if (!(home->spills & FLAG_SPILL_PEER))
        return list;
    bool any_peer = false;
    for (CUdevice device = gpus_count() - 1; device >= 0; device--) {
        int reachable = 0;
        CUuuid uuid;
        if (device != home->device &&
            REAL(cuDeviceCanAccessPeer)(&reachable, home->device, device) == CUDA_SUCCESS && reachable &&
            REAL(cuDeviceGetUuid)(&uuid, device) == CUDA_SUCCESS &&
            push(&list, (struct place){.home = home, .device = device})) {
            memcpy(list->uuid, uuid.bytes, sizeof list->uuid);
            any_peer = true;
        }
    }
    if (!any_peer)
        log_once("nothing spills to a peer: CUDA device %d %s.", home->device,
                 gpus_count() > 1 ? "cannot reach the memory of any other GPU that this process sees"
                                  : "is the only GPU that this process sees");
    return list;
}

struct place *places_of(struct gpu *home) {
    pthread_mutex_lock(&lock);
    if (!places[home->device])
        places[home->device] = find_places(home);
    struct place *list = places[home->device];
    any_places = true;
    pthread_mutex_unlock(&lock);
    return list;
}

/* These two need the lock. */

static struct wire_frame frame_for(struct place *place, uint64_t total_bytes, uint32_t flags) {
    struct wire_frame frame = {.kind = KIND_SPILL, .flags = flags, .size = total_bytes};
    memcpy(frame.blob, place->uuid, sizeof place->uuid);
    return frame;
}

static void report(struct place *place) {
    struct wire_frame frame = frame_for(place, place->bytes, FLAG_RESUMED);
    gpu_ask(place->home, &frame, NULL, NEED_NOT);
    if ((place->unreported = frame.kind == 0))
        chore_start(&reporting);
}

bool place_charge(struct place *place, uint64_t bytes, uint64_t *room_bytes) {
    pthread_mutex_lock(&lock);
    if (broker_is_new) /* or it would take all that is held here for a new wish */
        report(place);
    uint64_t total_bytes = place->bytes + bytes < bytes ? UINT64_MAX : place->bytes + bytes;
    struct wire_frame frame = frame_for(place, total_bytes, 0);
    /* The caller has just tried the GPU, and waited there for a broker if it had to. */
    bool allowed = gpu_ask(place->home, &frame, NULL, NEED_NOT);
    if (allowed)
        place->bytes = total_bytes;
    if (frame.kind == 0) { /* it may have been granted all the same */
        place->unreported = true;
        chore_start(&reporting);
    }
    *room_bytes = frame.kind == KIND_DENIED ? frame.size : 0;
    pthread_mutex_unlock(&lock);
    return allowed;
}

void place_refund(struct place *place, uint64_t bytes) {
    pthread_mutex_lock(&lock);
    place->bytes -= bytes;
    report(place);
    pthread_mutex_unlock(&lock);
}

static bool report_all(void) {
    pthread_mutex_lock(&lock);
    bool all = atomic_exchange(&broker_is_new, false);
    for (CUdevice device = 0; device < gpus_count(); device++)
        for (struct place *place = places[device]; place; place = place->next)
            if (all || place->unreported)
                report(place);
    pthread_mutex_unlock(&lock);
    return false;
}

static void report_to_new_broker(void) {
    if (any_places) {
        broker_is_new = true;
        chore_start(&reporting);
    }
}

static void forget_places(void) {
    memset(places, 0, sizeof places);
    any_places = broker_is_new = false;
    pthread_mutex_init(&lock, NULL);
}

KEEPER(.reconnected = report_to_new_broker, .forked = forget_places)
