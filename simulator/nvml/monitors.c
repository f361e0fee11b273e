/* What monitors ask beyond the broker's needs. The lists are those of processes.c in newer forms. */
#include "library.h"

#include <stdlib.h>

enum { MAX_LISTED = MAX_PROCESSES + 1 }; /* with a garbage sample */
enum { MODE_COMPUTE, MODE_GRAPHICS, MODE_MPS, MODE_ALL };

static nvmlReturn_t gather(nvmlDevice_t device, unsigned mode, nvmlProcessInfo_t *found, unsigned *count) {
    nvmlReturn_t (*const lists[])(nvmlDevice_t, unsigned *, nvmlProcessInfo_t *) = {
        [MODE_COMPUTE] = nvmlDeviceGetComputeRunningProcesses_v3,
        [MODE_GRAPHICS] = nvmlDeviceGetGraphicsRunningProcesses_v3,
        [MODE_MPS] = nvmlDeviceGetMPSComputeRunningProcesses_v3,
    };
    nvmlReturn_t result = NVML_SUCCESS;
    for (unsigned kind = 0; kind < MODE_ALL && !result; kind++) {
        unsigned room = MAX_LISTED - *count;
        if ((mode == kind || mode == MODE_ALL) && !(result = lists[kind](device, &room, found + *count)))
            *count += room;
    }
    return result;
}

static nvmlReturn_t list_details(nvmlDevice_t device, nvmlProcessDetailList_v1_t *list) {
    if (SWITCH(NVML_WIDE_RECORDS)) /* this function took their place */
        return NVML_ERROR_FUNCTION_NOT_FOUND;
    if (!list || list->version != nvmlProcessDetailList_v1 || list->mode > MODE_ALL ||
        (list->numProcArrayEntries && !list->procArray))
        return NVML_ERROR_INVALID_ARGUMENT;
    nvmlProcessInfo_t *found = calloc(MAX_LISTED, sizeof *found);
    unsigned room = list->numProcArrayEntries, count = 0;
    nvmlReturn_t result = found ? gather(device, list->mode, found, &count) : NVML_ERROR_MEMORY;
    for (unsigned at = 0; !result && at < count && at < room; at++)
        list->procArray[at] = (nvmlProcessDetail_v1_t){found[at].pid, found[at].usedGpuMemory, ~0U, ~0U, 0};
    free(found);
    list->numProcArrayEntries = count;
    return result ?: count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRunningProcessDetailList(nvmlDevice_t device, nvmlProcessDetailList_t *list) {
    return ON_DEVICE(device, list_details(device, list));
}

static nvmlReturn_t list_samples(nvmlDevice_t device, nvmlProcessesUtilizationInfo_v1_t *list) {
    if (!list)
        return NVML_ERROR_INVALID_ARGUMENT;
    if (list->version != nvmlProcessesUtilizationInfo_v1)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    nvmlProcessUtilizationSample_t *found = calloc(MAX_LISTED, sizeof *found);
    if (!found)
        return NVML_ERROR_MEMORY;
    unsigned *count = &list->processSamplesCount;
    nvmlReturn_t result =
        nvmlDeviceGetProcessUtilization(device, list->procUtilArray ? found : NULL, count, list->lastSeenTimeStamp);
    for (unsigned at = 0; !result && at < *count; at++)
        list->procUtilArray[at] = (nvmlProcessUtilizationInfo_v1_t){
            found[at].timeStamp, found[at].pid, .smUtil = found[at].smUtil, .memUtil = found[at].memUtil};
    free(found);
    return result;
}

nvmlReturn_t nvmlDeviceGetProcessesUtilizationInfo(nvmlDevice_t device, nvmlProcessesUtilizationInfo_t *list) {
    return ON_DEVICE(device, list_samples(device, list));
}

nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned *milliwatts) {
    (void)milliwatts;
    return ON_DEVICE(device, NVML_ERROR_NOT_SUPPORTED);
}

nvmlReturn_t nvmlDeviceGetEccMode(nvmlDevice_t device, nvmlEnableState_t *current, nvmlEnableState_t *pending) {
    (void)current, (void)pending;
    return ON_DEVICE(device, NVML_ERROR_NOT_SUPPORTED);
}

/* nvidia-smi will not start without this private table. It finds the cards through one slot, as NVIDIA's own
 * mock of NVML shows, and does without the rest. Its list of processes is among those. */
enum { SLOTS = 256, SLOT_OF_HANDLES = 81 };

static nvmlReturn_t unsupported(void) {
    return NVML_ERROR_NOT_SUPPORTED;
}

EXPORT nvmlReturn_t nvmlInternalGetExportTable(const void **table, const void *id) {
    typedef void (*slot)(void);
    static slot slots[SLOTS];
    (void)id;
    slots[0] = (slot)sizeof slots;
    for (int at = 1; at < SLOTS; at++)
        slots[at] = at == SLOT_OF_HANDLES ? (slot)nvmlDeviceGetHandleByIndex_v2 : (slot)unsupported;
    return ANYTIME(ANSWER(table, slots));
}

/* It also listens for events while it reads a card. None ever happens here. */
nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    static char empty;
    return INITIALISED(ANSWER(set, (nvmlEventSet_t)&empty));
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
    return INITIALISED(set ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT);
}
