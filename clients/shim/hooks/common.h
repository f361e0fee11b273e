/* Small things that several hooks need. */
#pragma once
#include "core/account.h"

enum { NO_DEVICE = -1, MAX_DEVICES = WIRE_MAX_GPUS };

/* The ordinal of the GPU that a location names, or NO_DEVICE. */
static inline CUdevice device_of_location(const CUmemLocation *location) {
    enum { LOCALITY_DOMAIN = 6 }; /* a part of a GPU, whose ordinal is the first byte; CUDA 13.0 lacks it */
    if ((int)location->type == LOCALITY_DOMAIN)
        return *(const unsigned char *)&location->id;
    return location->type == CU_MEM_LOCATION_TYPE_DEVICE ? location->id : NO_DEVICE;
}

/* Arithmetic that saturates, so that an absurd size stays absurd. */
static inline uint64_t size_times(uint64_t a, uint64_t b) {
    uint64_t product;
    return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

static inline uint64_t size_plus(uint64_t a, uint64_t b) {
    return a > UINT64_MAX - b ? UINT64_MAX : a + b;
}

static inline uint64_t size_minus(uint64_t a, uint64_t b) {
    return a > b ? a - b : 0;
}

static inline bool has_room_for(struct gpu *gpu, uint64_t bytes) {
    uint64_t total_bytes, free_bytes;
    gpu_standing(gpu, &total_bytes, &free_bytes);
    return bytes <= free_bytes;
}

/* For memory that can outlive contexts: with the last of it the process leaves the GPU, which the broker
 * learns from a measurement. */
static inline void refund_contextless(struct gpu *gpu, uint64_t bytes) {
    account_refund(gpu, bytes);
    if (gpu->contexts == 0)
        gpu_measure_soon(gpu);
}
