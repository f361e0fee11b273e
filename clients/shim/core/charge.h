/* Charges to the account that may need more credit, and so may ask the broker.
 *
 * Charge first, call the driver, refund on failure. On free, release first and refund after.
 * A charge may run the keepers' `trim` and `refresh`, so hold no lock that those take. */
#pragma once
#include "core/account.h"

/* Asks the broker if short, and trims before it takes no for an answer. A denial is counted and
 * explained to the user. May wait as long as GPUQUOTA_WAIT allows. On false, return out-of-memory. */
bool account_charge(struct gpu *gpu, uint64_t bytes);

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
