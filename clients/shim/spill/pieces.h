/* A piece is cuMemCreate memory in one place, and paid for there. That call needs no context on a peer,
 * which would cost hundreds of MiB, and gives the host's memory an ordinary device address. */
#pragma once
#include "spill/places.h"

struct piece {
    CUmemGenericAllocationHandle handle;
    uint64_t bytes;
    struct gpu *home;
    struct place *place; /* NULL if it is on the GPU itself */
};

/* In the first place that takes all of it. `props` are as for the GPU itself. */
bool piece_spill(struct gpu *home, uint64_t bytes, const CUmemAllocationProp *props, struct piece *piece);

/* For a block: one piece as above, or for one larger than the job's limit, as many as it takes, beginning
 * on the GPU itself. Returns their count, or 0. */
enum { MAX_PIECES = WIRE_MAX_GPUS + 1 };
unsigned pieces_spill(struct gpu *home, uint64_t bytes, struct piece pieces[MAX_PIECES]);

/* Once it is mapped nowhere. */
void piece_release(const struct piece *piece);

/* Tells the user, once for each place, that the driver will not spill there. */
void piece_complain(struct place *place, CUresult result);
