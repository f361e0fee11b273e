/* Inside a job, a card's memory is the job's share. */
#include "nvml/share.h"

/* As on a card, this version counts what is reserved as used. */
HOOK(nvmlDeviceGetMemoryInfo, nvmlDevice_t device, nvmlMemory_t *memory) {
    struct share share;
    nvmlReturn_t result = REAL(nvmlDeviceGetMemoryInfo)(device, memory);
    if (result == NVML_SUCCESS && share_of(device, &share))
        *memory = (nvmlMemory_t){
            .total = share.total_bytes, .free = share.free_bytes, .used = share.total_bytes - share.free_bytes};
    return result;
}

HOOK(nvmlDeviceGetMemoryInfo_v2, nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    struct share share;
    nvmlReturn_t result = REAL(nvmlDeviceGetMemoryInfo_v2)(device, memory);
    if (result == NVML_SUCCESS && share_of(device, &share))
        *memory = (nvmlMemory_v2_t){.version = memory->version,
                                    .total = share.total_bytes,
                                    .reserved = share.total_bytes - share.free_bytes - share.used_bytes,
                                    .free = share.free_bytes,
                                    .used = share.used_bytes};
    return result;
}
