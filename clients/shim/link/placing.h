/* Has the broker say which GPUs this process is to see, and sets CUDA_VISIBLE_DEVICES before the driver reads
 * it. The policy is in quota/rules/jobs/placing.py. */
#pragma once
#include <stdbool.h>

enum placement {
    LEFT_AS_IT_WAS,
    TRANSLATED, /* the driver is given UUIDs, and a program with a copy of its own numbers may keep that */
    PLACED,
    NO_ROOM,
    NOT_PLACEABLE,
};

/* May wait for room. After the last two outcomes the user has been told why. Keeps errno. */
enum placement placing_settle(void);

bool gpus_are_hidden_on_purpose(void);
