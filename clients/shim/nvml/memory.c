/* Inside a job, a card's memory is the job's share. */
#include "nvml/share.h"

/* NVML has no figure for a card whose memory is the host's. The job has a share of it all the same. */
static bool may_replace(nvmlReturn_t result, const void *memory) {
    return memory && (result == NVML_SUCCESS || result == NVML_ERROR_NOT_SUPPORTED);
}

/* As on a card, this version counts what is reserved as used. */
HOOK(nvmlDeviceGetMemoryInfo, nvmlDevice_t device, nvmlMemory_t *memory) {
    struct share share;
    nvmlReturn_t result = REAL(nvmlDeviceGetMemoryInfo)(device, memory);
    if (!may_replace(result, memory) || !share_of(device, &share))
        return result;
    *memory = (nvmlMemory_t){
        .total = share.total_bytes, .free = share.free_bytes, .used = share.total_bytes - share.free_bytes};
    return NVML_SUCCESS;
}

HOOK(nvmlDeviceGetMemoryInfo_v2, nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    struct share share;
    nvmlReturn_t result = REAL(nvmlDeviceGetMemoryInfo_v2)(device, memory);
    if (!may_replace(result, memory) || (result && memory->version != nvmlMemory_v2) ||
        !share_of(device, &share))
        return result;
    *memory = (nvmlMemory_v2_t){.version = memory->version,
                                .total = share.total_bytes,
                                .reserved = share.total_bytes - share.free_bytes - share.used_bytes,
                                .free = share.free_bytes,
                                .used = share.used_bytes};
    return NVML_SUCCESS;
}
