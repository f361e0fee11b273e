#include "spill/pieces.h"

#include <stdio.h>

#include "core/charge.h"
#include "hooks/common.h"
#include "link/log.h"
#include "loader/driver.h"
#include "memory/backing.h"

DRIVER_FUNCTION(cuDeviceGetAttribute);
DRIVER_FUNCTION(cuMemCreate);
DRIVER_FUNCTION(cuMemRelease);

struct name {
    char text[32];
};

static struct name name_of(const struct place *place) {
    struct name name = {"host memory"};
    if (place->device != ON_HOST)
        snprintf(name.text, sizeof name.text, "CUDA device %d", place->device);
    return name;
}

void piece_complain(struct place *place, CUresult result) {
    if (place && !atomic_exchange(&place->has_failed, true))
        log_say("the driver could not spill to %s (CUDA error %d).%s", name_of(place).text, (int)result,
                place->device == ON_HOST && result != CUDA_ERROR_OUT_OF_MEMORY
                    ? " That needs driver 535 or later."
                    : "");
}

static void announce(struct place *place) {
    if (!atomic_exchange(&place->has_spilled, true))
        log_say("the job's share of CUDA device %d is spent, so blocks spill to %s.\n"
                "          They can be 10 to 100 times slower there. See how much with: gpuquota status",
                place->home->device, name_of(place).text);
}

static CUresult create_on_host(struct piece *piece, CUmemAllocationProp props) {
    int node; /* the one nearest to the GPU */
    if (REAL(cuDeviceGetAttribute)(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, piece->home->device) || node < 0)
        node = 0;
    props.location = (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_HOST_NUMA, .id = node};
    props.allocFlags.gpuDirectRDMACapable = props.allocFlags.compressionType = 0;
    return REAL(cuMemCreate)(&piece->handle, piece->bytes, &props, 0);
}

static void refund(const struct piece *piece) {
    if (piece->place)
        place_refund(piece->place, piece->bytes);
    else
        refund_contextless(piece->home, piece->bytes);
}

/* For a piece that has been charged. */
static bool create(struct piece *piece, CUmemAllocationProp props) {
    CUdevice device = piece->place ? piece->place->device : piece->home->device;
    props.location = (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
    CUresult result = device == ON_HOST ? create_on_host(piece, props)
                                        : REAL(cuMemCreate)(&piece->handle, piece->bytes, &props, 0);
    if (result != CUDA_SUCCESS) {
        piece_complain(piece->place, result);
        refund(piece);
    } else if (piece->place) {
        announce(piece->place);
    }
    return result == CUDA_SUCCESS;
}

void piece_release(const struct piece *piece) {
    REAL(cuMemRelease)(piece->handle);
    refund(piece);
}

/* On false, `offers` has a piece of the size that would fit for each place, and then one of no size. */
static bool spill_whole(struct gpu *home, uint64_t bytes, const CUmemAllocationProp *props,
                        struct piece *piece, struct piece *offers) {
    for (struct place *place = places_of(home); place; place = place->next) {
        uint64_t room_bytes;
        *piece = (struct piece){.bytes = bytes, .home = home, .place = place};
        if (place_charge(place, bytes, &room_bytes) && create(piece, *props))
            return true;
        if (room_bytes >= PAGE_BYTES)
            *offers++ = (struct piece){.bytes = room_bytes / PAGE_BYTES * PAGE_BYTES, home, place};
    }
    offers->bytes = 0;
    return false;
}

bool piece_spill(struct gpu *home, uint64_t bytes, const CUmemAllocationProp *props, struct piece *piece) {
    struct piece offers[MAX_PIECES];
    return spill_whole(home, bytes, props, piece, offers);
}

unsigned pieces_spill(struct gpu *home, uint64_t bytes, struct piece pieces[MAX_PIECES]) {
    static const CUmemAllocationProp plain = {.type = CU_MEM_ALLOCATION_TYPE_PINNED};
    struct piece offers[1 + MAX_PIECES] = {{.home = home}};
    if (spill_whole(home, bytes, &plain, &pieces[0], offers + 1))
        return 1;
    uint64_t limit_bytes, offered_bytes = 0;
    gpu_standing(home, &limit_bytes, &offers[0].bytes);
    struct piece *first = offers[0].bytes ? offers : offers + 1;
    for (struct piece *offer = first; offer->bytes; offer++)
        offered_bytes += offer->bytes;
    if (bytes <= limit_bytes || bytes > offered_bytes)
        return 0;

    /* Offers can overlap, as peers share one cap, so any of them may be denied after all. */
    unsigned count = 0;
    for (struct piece *offer = first; bytes && offer->bytes; offer++) {
        uint64_t room_bytes = 0;
        offer->bytes = offer->bytes < bytes ? offer->bytes : bytes;
        bool charged = offer->place ? place_charge(offer->place, offer->bytes, &room_bytes)
                                    : account_try_charge(home, offer->bytes);
        if (!charged && room_bytes >= PAGE_BYTES) {
            offer->bytes = room_bytes / PAGE_BYTES * PAGE_BYTES;
            charged = place_charge(offer->place, offer->bytes, &room_bytes);
        }
        if (charged && create(offer, plain)) {
            pieces[count++] = *offer;
            bytes -= offer->bytes;
        }
    }
    while (bytes && count)
        piece_release(&pieces[--count]);
    return count;
}
