/* Inside a job, a card's processes are the job's own, each with what it is charged.
 *
 * Filtering NVML's list would not do: that puts pooled memory down to the broker, leaves managed memory out,
 * and in a container may have the host's pids. */
#include <stdlib.h>
#include <string.h>

#include "nvml/share.h"

enum { MODE_COMPUTE = 0, MODE_ALL = 3 }; /* older headers have no names for them */

/* Each older kind of record is a start of the newest. */
_Static_assert(offsetof(nvmlProcessInfo_v1_t, usedGpuMemory) == offsetof(nvmlProcessDetail_v1_t, usedGpuMemory) &&
                   offsetof(nvmlProcessInfo_t, gpuInstanceId) == offsetof(nvmlProcessDetail_v1_t, gpuInstanceId) &&
                   sizeof(nvmlProcessInfo_t) <= sizeof(nvmlProcessDetail_v1_t),
               "NVML's records have changed");

/* The driver is asked for the size of its own list first, and so judges the device and the caller. */
static bool is_refusal(nvmlReturn_t result) {
    return result != NVML_SUCCESS && result != NVML_ERROR_INSUFFICIENT_SIZE;
}

/* All are listed as compute processes and as nothing else, so that no byte is counted twice. */
static nvmlReturn_t list(const struct share *share, bool is_compute, unsigned *count, void *records,
                         size_t record_bytes) {
    unsigned room = records ? *count : 0;
    *count = 0;
    if (!is_compute)
        return NVML_SUCCESS;
    struct process *processes = share_processes(share, count);
    if (!processes)
        return NVML_ERROR_MEMORY;
    for (unsigned index = 0; index < *count && index < room; index++) {
        nvmlProcessDetail_v1_t record = {.pid = processes[index].pid,
                                         .usedGpuMemory = processes[index].used_bytes,
                                         .gpuInstanceId = ~0U,
                                         .computeInstanceId = ~0U};
        memcpy((char *)records + index * record_bytes, &record, record_bytes);
    }
    free(processes);
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

#define LIST(name, is_compute, record)                                                                       \
    HOOK(name, nvmlDevice_t device, unsigned *count, record *records) {                                      \
        struct share share;                                                                                  \
        if (!count || (*count && !records) || !share_with_pids(device, &share))                              \
            return REAL(name)(device, count, records);                                                       \
        nvmlReturn_t result = REAL(name)(device, &(unsigned){0}, NULL);                                      \
        return is_refusal(result) ? result : list(&share, is_compute, count, records, sizeof *records);      \
    }

LIST(nvmlDeviceGetComputeRunningProcesses, true, nvmlProcessInfo_v1_t)
LIST(nvmlDeviceGetComputeRunningProcesses_v2, true, nvmlProcessInfo_v2_t)
LIST(nvmlDeviceGetComputeRunningProcesses_v3, true, nvmlProcessInfo_t)
LIST(nvmlDeviceGetGraphicsRunningProcesses, false, nvmlProcessInfo_v1_t)
LIST(nvmlDeviceGetGraphicsRunningProcesses_v2, false, nvmlProcessInfo_v2_t)
LIST(nvmlDeviceGetGraphicsRunningProcesses_v3, false, nvmlProcessInfo_t)
LIST(nvmlDeviceGetMPSComputeRunningProcesses, false, nvmlProcessInfo_v1_t)
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v2, false, nvmlProcessInfo_v2_t)
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v3, false, nvmlProcessInfo_t)

HOOK(nvmlDeviceGetRunningProcessDetailList, nvmlDevice_t device, nvmlProcessDetailList_v1_t *asked) {
    struct share share;
    if (!asked || asked->version != nvmlProcessDetailList_v1 ||
        (asked->numProcArrayEntries && !asked->procArray) || !share_with_pids(device, &share))
        return REAL(nvmlDeviceGetRunningProcessDetailList)(device, asked);
    nvmlProcessDetailList_v1_t probe = {.version = asked->version, .mode = asked->mode};
    nvmlReturn_t result = REAL(nvmlDeviceGetRunningProcessDetailList)(device, &probe);
    if (is_refusal(result))
        return result;
    return list(&share, asked->mode == MODE_COMPUTE || asked->mode == MODE_ALL, &asked->numProcArrayEntries,
                asked->procArray, sizeof *asked->procArray);
}

/* Drops the samples of other processes. `pid_offset` is where a sample has its pid. */
static nvmlReturn_t keep_own(nvmlDevice_t device, unsigned *count, void *samples, size_t sample_bytes,
                             size_t pid_offset) {
    struct share share;
    if (!samples || !share_with_pids(device, &share))
        return NVML_SUCCESS;
    unsigned kept = 0, pid;
    for (unsigned index = 0; index < *count; index++) {
        char *sample = (char *)samples + index * sample_bytes;
        memcpy(&pid, sample + pid_offset, sizeof pid);
        if (share_has_process(&share, pid))
            memmove((char *)samples + kept++ * sample_bytes, sample, sample_bytes);
    }
    *count = kept;
    return kept ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

HOOK(nvmlDeviceGetProcessUtilization, nvmlDevice_t device, nvmlProcessUtilizationSample_t *samples,
     unsigned *count, unsigned long long since_us) {
    unsigned room = count ? *count : 0;
    nvmlReturn_t result = REAL(nvmlDeviceGetProcessUtilization)(device, samples, count, since_us);
    if (result != NVML_SUCCESS || !count || *count > room)
        return result;
    return keep_own(device, count, samples, sizeof *samples, offsetof(nvmlProcessUtilizationSample_t, pid));
}

HOOK(nvmlDeviceGetProcessesUtilizationInfo, nvmlDevice_t device, nvmlProcessesUtilizationInfo_v1_t *asked) {
    unsigned room = asked ? asked->processSamplesCount : 0;
    nvmlReturn_t result = REAL(nvmlDeviceGetProcessesUtilizationInfo)(device, asked);
    if (result != NVML_SUCCESS || !asked || asked->version != nvmlProcessesUtilizationInfo_v1 ||
        asked->processSamplesCount > room)
        return result;
    return keep_own(device, &asked->processSamplesCount, asked->procUtilArray, sizeof *asked->procUtilArray,
                    offsetof(nvmlProcessUtilizationInfo_v1_t, pid));
}
