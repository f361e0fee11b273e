#pragma once
#include <stdint.h>
#include <stdio.h>

enum { UUID_TEXT_BYTES = 41 };

/* As NVML spells it. */
static inline void uuid_spell(const uint8_t uuid[16], char text[UUID_TEXT_BYTES]) {
    text += sprintf(text, "GPU");
    for (int at = 0; at < 16; at++)
        text += sprintf(text, at == 0 || (at >= 4 && at <= 10 && at % 2 == 0) ? "-%02x" : "%02x", uuid[at]);
}
