/* The NVML shim: inside a job, a card's memory is the job's share, as cuMemGetInfo reports it. */
#include <ctype.h>
#include <string.h>

#include "link/observer.h"
#include "loader/driver.h"

#define UUID_PREFIX "GPU-"
#define UUID_DIGITS 32

DRIVER_FUNCTION(nvmlDeviceGetUUID);

static bool read_uuid(nvmlDevice_t device, uint8_t uuid[16]) {
    char text[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
    if (REAL(nvmlDeviceGetUUID)(device, text, sizeof text) != NVML_SUCCESS ||
        strncmp(text, UUID_PREFIX, strlen(UUID_PREFIX)) != 0)
        return false;
    size_t count = 0;
    for (const char *at = text + strlen(UUID_PREFIX); *at; at++) {
        if (*at == '-')
            continue;
        if (count == UUID_DIGITS || !isxdigit((unsigned char)*at))
            return false;
        int digit = *at <= '9' ? *at - '0' : (*at | 0x20) - 'a' + 10;
        uuid[count / 2] = (uint8_t)(count % 2 ? uuid[count / 2] | digit : digit << 4);
        count++;
    }
    return count == UUID_DIGITS;
}

/* Where the broker cannot say, the card's own figures stand: a monitor such as nvidia-smi must keep
 * working, and no memory can be had without the broker anyway. */
static bool standing(nvmlDevice_t device, uint64_t *total_bytes, uint64_t *free_bytes) {
    uint8_t uuid[16];
    return read_uuid(device, uuid) && observer_standing(uuid, total_bytes, free_bytes);
}

HOOK(nvmlDeviceGetMemoryInfo, nvmlDevice_t device, nvmlMemory_t *memory) {
    uint64_t total, free;
    nvmlReturn_t result = REAL(nvmlDeviceGetMemoryInfo)(device, memory);
    if (result == NVML_SUCCESS && standing(device, &total, &free))
        *memory = (nvmlMemory_t){.total = total, .free = free, .used = total - free};
    return result;
}

/* The driver's reserve is outside every job's share. */
HOOK(nvmlDeviceGetMemoryInfo_v2, nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    uint64_t total, free;
    nvmlReturn_t result = REAL(nvmlDeviceGetMemoryInfo_v2)(device, memory);
    if (result == NVML_SUCCESS && standing(device, &total, &free))
        *memory = (nvmlMemory_v2_t){
            .version = memory->version, .total = total, .reserved = 0, .free = free, .used = total - free};
    return result;
}

/* A loader may open its inner library here. */
static nvmlReturn_t started(nvmlReturn_t result) {
    driver_follow_global();
    return result;
}

HOOK_OUTER(nvmlInit, void) {
    return started(REAL(nvmlInit)());
}

HOOK_OUTER(nvmlInit_v2, void) {
    return started(REAL(nvmlInit_v2)());
}

HOOK_OUTER(nvmlInitWithFlags, unsigned flags) {
    return started(REAL(nvmlInitWithFlags)(flags));
}
