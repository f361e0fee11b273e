/* Charges to the account that may need more credit, and so may ask the broker.
 *
 * Charge first, call the driver, refund on failure. On free, release first and refund after.
 * A charge may run the keepers' `trim` and `refresh`, so hold no lock that those take. */
#pragma once
#include "core/account.h"

/* Asks the broker if short, and trims before it takes no for an answer. A denial is counted and
 * explained to the user. May wait for a broker as long as GPUQUOTA_WAIT allows. On false, undo the call,
 * let go of every lock, and call account_await: if that is true start again, else return out-of-memory. */
bool account_charge(struct gpu *gpu, uint64_t bytes);

/* Waits for a resize or for room, if that was the broker's answer to this thread's latest charge. */
bool account_await(void);
bool account_is_to_wait(void);

/* The same, and the process may be parked meanwhile. After false the caller must not touch the driver. */
bool account_await_aside(void);

/* For what the call had been charged before, and will need again once it has been undone. */
void account_await_also(uint64_t bytes);
void account_await_nothing(void);

/* The same for memory that is on the card already, which a measurement would count a second time. */
bool account_charge_taken(struct gpu *gpu, uint64_t bytes);

/* Waits for a measurement that is due, unless the credit would still be ample after these bytes. */
void account_settle(struct gpu *gpu, uint64_t bytes);

/* While set, this thread's account_charge is denied at once, and neither counted nor explained. */
void account_hush(bool hushed);

/* For a caller with another way: may ask the broker, but neither trims, waits nor explains. */
bool account_try_charge(struct gpu *gpu, uint64_t bytes);

/* For memory that is already taken and cannot be given back. Past the limit, the job gets no more. */
void account_force(struct gpu *gpu, uint64_t bytes);
