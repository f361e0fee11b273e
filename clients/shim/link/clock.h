#pragma once
#include <stdint.h>
#include <time.h>

static inline uint64_t clock_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

static inline struct timespec clock_timespec(uint64_t ms) {
    return (struct timespec){.tv_sec = (time_t)(ms / 1000), .tv_nsec = (long)(ms % 1000) * 1000000};
}

/* A signal may cut it short. Keeps errno. */
static inline void clock_sleep(uint64_t ms) {
    struct timespec length = clock_timespec(ms);
    clock_nanosleep(CLOCK_MONOTONIC, 0, &length, NULL);
}
