/* Memory that the driver takes and releases by itself, and whose size can only be read: a stream-ordered
 * pool, or a GPU's graph memory. The account follows that reading.
 *
 * A call that may grow a reserve goes:
 *
 *     reserve_begin;  reserve_advance(expected growth);  the driver's call;
 *     if (!reserve_cover) undo the call;  reserve_end
 *
 * All of these read the driver, so they need relaxed capture mode. */
#pragma once
#include "core/gpu.h"
#include "park/obstacles.h"

enum reserve_kind {
    RESERVE_CACHE,    /* a trim may shrink it */
    RESERVE_MANAGED,  /* the same, and NVML does not see it */
    RESERVE_FIXED,    /* never shrinks */
    RESERVE_IMPORTED, /* another process pays for it */
};

struct reserve {
    CUresult (*read)(struct reserve *reserve, uint64_t *bytes);
    enum obstacle obstacle; /* that its bytes are to parking */
    pthread_mutex_t turn; /* from begin to end. Keepers never take it, so it may be held while charging */
    uint64_t advance_bytes;
    bool misjudged; /* it grew past the advance, which a measurement may have taken for overhead */

    pthread_mutex_t lock; /* guards the rest; taken after `turn` */
    struct gpu *gpu;      /* NULL while there is nothing to follow */
    enum reserve_kind kind;
    uint64_t charged_bytes;
    bool growing;
};

void reserve_init(struct reserve *reserve, CUresult (*read)(struct reserve *, uint64_t *),
                  enum obstacle obstacle);

/* With `lock` held: brings the account to the driver's reading, or to a size known otherwise. */
void reserve_follow(struct reserve *reserve);
void reserve_settle(struct reserve *reserve, uint64_t bytes);

void reserve_begin(struct reserve *reserve, struct gpu *gpu);

/* Follows the driver, and returns the bytes that are reserved and paid for. */
uint64_t reserve_size(struct reserve *reserve);

/* Sees to it that this much growth is paid for. False is a denial. */
bool reserve_advance(struct reserve *reserve, uint64_t bytes);

/* Pays for growth beyond the advance. False is a denial. */
bool reserve_cover(struct reserve *reserve);

/* Refunds what was not needed. Growth that is still unpaid is charged even past the limit. */
void reserve_end(struct reserve *reserve);
