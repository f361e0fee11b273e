/* The simulated libnvidia-ml.so.1. It reads the machine's state and holds nothing on a card. */
#pragma once

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#pragma GCC visibility push(default)
#include <nvml.h>
#pragma GCC visibility pop

#include "card/state.h"

#define EXPORT __attribute__((visibility("default")))
#define SWITCH(name) machine_switch(machine, SWITCH_##name)
#define CARD_IS(card, name) card_is(machine, card, SWITCH_##name)

/* Each function's body: `effect` is evaluated if NVML is initialised and no fault or bad handle is in
 * the way. With a device it can use `card`, that device's index. */
#define ANYTIME(effect) call_ends(__func__, call_begins(__func__) ?: (effect))
#define INITIALISED(effect) ANYTIME(check_initialised() ?: (effect))
#define ON_DEVICE(device, effect)                                                                            \
    ({                                                                                                       \
        int card = 0;                                                                                        \
        INITIALISED(find_card(device, &card) ?: (effect));                                                   \
    })
#define ANSWER(output, value) ((output) ? (*(output) = (value), NVML_SUCCESS) : NVML_ERROR_INVALID_ARGUMENT)

/* The one machine of this process, opened at its first use. NULL outside a simulation. */
#define machine machine_of_environment()

nvmlReturn_t call_begins(const char *symbol);
nvmlReturn_t call_ends(const char *symbol, nvmlReturn_t result);
nvmlReturn_t check_initialised(void);
nvmlReturn_t find_card(nvmlDevice_t device, int *card);
/* Whether the caller may ask about the memory and the processes of the whole card. */
nvmlReturn_t check_privilege(int card);
nvmlReturn_t copy_text(char *to, unsigned size, const char *text);
