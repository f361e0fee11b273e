/* The places that a GPU spills to, and what this process has in each. There is no credit for them: the
 * broker is asked before each block and told after each free. */
#pragma once
#include "core/gpu.h"

enum { ON_HOST = -1 };

/* Never freed. */
struct place {
    struct place *next;
    struct gpu *home;
    CUdevice device; /* the peer, or ON_HOST */
    uint8_t uuid[16];
    _Atomic bool has_spilled, has_failed; /* so that the user is told once */

    /* The rest belongs to places.c. */
    uint64_t bytes;
    bool unreported;
};

/* The first of a list, in the order in which to try them: the peers that the GPU can reach, then the host.
 * NULL if the host is out of memory. */
struct place *places_of(struct gpu *home);

/* On false, `room_bytes` is how much would have fitted. */
bool place_charge(struct place *place, uint64_t bytes, uint64_t *room_bytes);

void place_refund(struct place *place, uint64_t bytes);
