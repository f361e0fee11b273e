/* The cards, in NVML's order and whatever CUDA_VISIBLE_DEVICES says. */
#include "library.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

static char handles[MAX_GPUS];

nvmlReturn_t find_card(nvmlDevice_t device, int *card) {
    uintptr_t index = (uintptr_t)device - (uintptr_t)handles;
    if (index >= (uintptr_t)machine->state->card_count)
        return NVML_ERROR_INVALID_ARGUMENT;
    *card = index;
    if (CARD_IS(*card, NO_PERMISSION))
        return NVML_ERROR_NO_PERMISSION;
    return *card == SWITCH(LOST_GPU) ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS;
}

nvmlReturn_t check_privilege(int card) {
    return CARD_IS(card, MIG) && SWITCH(MIG_DENIES_QUERIES) ? NVML_ERROR_NO_PERMISSION : NVML_SUCCESS;
}

static nvmlReturn_t handle_of(int card, nvmlDevice_t *device) {
    if (card < 0 || card_number(machine, card) < 0)
        return NVML_ERROR_NOT_FOUND;
    nvmlDevice_t handle = (nvmlDevice_t)&handles[card];
    return find_card(handle, &card) ?: ANSWER(device, handle);
}

static nvmlReturn_t by_index(unsigned index, nvmlDevice_t *device) {
    int card = card_with_number(machine, index);
    return card < 0 ? NVML_ERROR_INVALID_ARGUMENT : handle_of(card, device);
}

static nvmlReturn_t by_uuid(const char *uuid, nvmlDevice_t *device) {
    for (int card = 0; uuid && card < machine->state->card_count; card++) {
        char text[41];
        card_uuid_text(machine, card, text);
        if (strcmp(text, uuid) == 0)
            return handle_of(card, device);
    }
    return uuid ? NVML_ERROR_NOT_FOUND : NVML_ERROR_INVALID_ARGUMENT;
}

static nvmlReturn_t by_pci_address(const char *address, nvmlDevice_t *device) {
    if (!address)
        return NVML_ERROR_INVALID_ARGUMENT;
    return handle_of(card_at_pci_address(machine, address), device);
}

EXPORT nvmlReturn_t nvmlDeviceGetCount(unsigned *count) {
    return INITIALISED(ANSWER(count, open_card_count(machine)));
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    return INITIALISED(ANSWER(count, open_card_count(machine)));
}

EXPORT nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t *device) {
    return INITIALISED(by_index(index, device));
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    return INITIALISED(by_index(index, device));
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
    return INITIALISED(by_uuid(uuid, device));
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *address, nvmlDevice_t *device) {
    return INITIALISED(by_pci_address(address, device));
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index) {
    return ON_DEVICE(device, ANSWER(index, card_number(machine, card)));
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *number) {
    return ON_DEVICE(device, ANSWER(number, card));
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned size) {
    char text[64];
    return ON_DEVICE(device, (card_name(machine, card, text, sizeof text), copy_text(name, size, text)));
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned size) {
    char text[41];
    return ON_DEVICE(device, (card_uuid_text(machine, card, text), copy_text(uuid, size, text)));
}

static nvmlPciInfo_t pci_info(int card) {
    nvmlPciInfo_t info = {.bus = (unsigned char)card_pci_bus(card)};
    snprintf(info.busIdLegacy, sizeof info.busIdLegacy, "0000:%02X:00.0", info.bus);
    snprintf(info.busId, sizeof info.busId, "00000000:%02X:00.0", info.bus);
    return info;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *info) {
    return ON_DEVICE(device, ANSWER(info, pci_info(card)));
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) {
    return ON_DEVICE(device, ANSWER(major, 8) ?: ANSWER(minor, 0));
}

nvmlReturn_t nvmlDeviceGetArchitecture(nvmlDevice_t device, nvmlDeviceArchitecture_t *architecture) {
    return ON_DEVICE(device, ANSWER(architecture, NVML_DEVICE_ARCH_AMPERE));
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t *mode) {
    return ON_DEVICE(device, ANSWER(mode, CARD_IS(card, PROHIBITED)  ? NVML_COMPUTEMODE_PROHIBITED
                                          : CARD_IS(card, EXCLUSIVE) ? NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
                                                                     : NVML_COMPUTEMODE_DEFAULT));
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    return ON_DEVICE(device, CARD_IS(card, MIG) ? ANSWER(current, 1) ?: ANSWER(pending, 1)
                                                : NVML_ERROR_NOT_SUPPORTED);
}

EXPORT nvmlReturn_t nvmlDeviceGetNumaNodeId(nvmlDevice_t device, unsigned *node) {
    return ON_DEVICE(device,
                     CARD_IS(card, KEEPS_DEAD_PAGES) ? ANSWER(node, card + 1) : NVML_ERROR_NOT_SUPPORTED);
}

nvmlReturn_t nvmlDeviceGetPersistenceMode(nvmlDevice_t device, nvmlEnableState_t *mode) {
    return ON_DEVICE(device, ANSWER(mode, NVML_FEATURE_ENABLED));
}

nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t device, unsigned *is_mig) {
    return ON_DEVICE(device, ANSWER(is_mig, 0));
}

static nvmlReturn_t peer_status(nvmlDevice_t peer, nvmlGpuP2PStatus_t *status) {
    int card;
    return find_card(peer, &card)
               ?: ANSWER(status, SWITCH(PEER_ACCESS) ? NVML_P2P_STATUS_OK : NVML_P2P_STATUS_NOT_SUPPORTED);
}

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t device, nvmlDevice_t peer, nvmlGpuP2PCapsIndex_t capability,
                                    nvmlGpuP2PStatus_t *status) {
    (void)capability;
    return ON_DEVICE(device, peer_status(peer, status));
}

/* What a card without the feature answers. None reads its other arguments. */
#define UNSUPPORTED(name)                                                                                      \
    EXPORT nvmlReturn_t unsupported_##name(nvmlDevice_t device) __asm__(#name);                                \
    nvmlReturn_t unsupported_##name(nvmlDevice_t device) {                                                     \
        int card;                                                                                              \
        return call_ends(#name, call_begins(#name)        ?:                                                 \
                                check_initialised()       ?:                                                 \
                                find_card(device, &card)  ?: NVML_ERROR_NOT_SUPPORTED); \
    }

UNSUPPORTED(nvmlDeviceGetBAR1MemoryInfo)
UNSUPPORTED(nvmlDeviceGetClockInfo)
UNSUPPORTED(nvmlDeviceGetComputeInstanceId)
UNSUPPORTED(nvmlDeviceGetConfComputeMemSizeInfo)
UNSUPPORTED(nvmlDeviceGetCurrPcieLinkGeneration)
UNSUPPORTED(nvmlDeviceGetCurrPcieLinkWidth)
UNSUPPORTED(nvmlDeviceGetDecoderUtilization)
UNSUPPORTED(nvmlDeviceGetDisplayActive)
UNSUPPORTED(nvmlDeviceGetDisplayMode)
UNSUPPORTED(nvmlDeviceGetDriverModel)
UNSUPPORTED(nvmlDeviceGetDriverModel_v2)
UNSUPPORTED(nvmlDeviceGetEncoderUtilization)
UNSUPPORTED(nvmlDeviceGetFanSpeed)
UNSUPPORTED(nvmlDeviceGetFieldValues)
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
UNSUPPORTED(nvmlDeviceGetGpuInstanceId)
UNSUPPORTED(nvmlDeviceGetMaxClockInfo)
UNSUPPORTED(nvmlDeviceGetMaxMigDeviceCount)
UNSUPPORTED(nvmlDeviceGetMigDeviceHandleByIndex)
UNSUPPORTED(nvmlDeviceGetNvLinkCapability)
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
UNSUPPORTED(nvmlDeviceGetNvLinkState)
UNSUPPORTED(nvmlDeviceGetPcieThroughput)
UNSUPPORTED(nvmlDeviceGetPerformanceState)
UNSUPPORTED(nvmlDeviceGetPowerManagementLimit)
UNSUPPORTED(nvmlDeviceGetPowerUsage)
UNSUPPORTED(nvmlDeviceGetSerial)
UNSUPPORTED(nvmlDeviceGetTemperature)
UNSUPPORTED(nvmlDeviceGetTemperatureV)
UNSUPPORTED(nvmlDeviceGetTotalEccErrors)

static nvmlReturn_t check_memory_query(int card) {
    return check_privilege(card) ?: CARD_IS(card, INTEGRATED) ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

/* Version 1 has no field for the driver's reserve, and counts it as used. */
static nvmlMemory_t memory_v1(int card) {
    int64_t total = machine->state->cards[card].total_bytes;
    int64_t in_no_instance = total - SWITCH(RESERVED_BYTES) - ledger_size(machine, card);
    int64_t free = ledger_free(machine, card) + in_no_instance;
    cgroups_narrow(machine, card, &free, &total);
    free = free > 0 ? free : 0;
    return (nvmlMemory_t){.total = total, .free = free, .used = total - free};
}

static nvmlReturn_t memory_v2(int card, nvmlMemory_v2_t *memory) {
    if (!memory)
        return NVML_ERROR_INVALID_ARGUMENT;
    if (memory->version != nvmlMemory_v2)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    nvmlMemory_t old = memory_v1(card);
    bool whole_card = (int64_t)old.total == machine->state->cards[card].total_bytes;
    memory->total = old.total;
    memory->free = old.free;
    memory->reserved = whole_card ? SWITCH(RESERVED_BYTES) : 0;
    memory->used = old.used - (SWITCH(NVML_USED_INCLUDES_RESERVED) ? 0 : memory->reserved);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    return ON_DEVICE(device, check_memory_query(card) ?: ANSWER(memory, memory_v1(card)));
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    return ON_DEVICE(device, check_memory_query(card) ?: memory_v2(card, memory));
}

/* Headers before CUDA 13.4 lack the limits per cgroup, so these have names of their own. */
struct limits {
    const char *path;
    unsigned long long soft_bytes, hard_bytes;
    unsigned long long used_bytes; /* only when they are read */
};
EXPORT nvmlReturn_t set_limits(nvmlDevice_t, struct limits *) __asm__("nvmlDeviceSetMemoryLimits_v1");
EXPORT nvmlReturn_t get_limits(nvmlDevice_t, struct limits *) __asm__("nvmlDeviceGetMemoryLimits_v1");

static nvmlReturn_t check_limits(const struct limits *limits) {
    if (!SWITCH(CGROUP_LIMITS))
        return NVML_ERROR_FUNCTION_NOT_FOUND;
    if (!limits || !limits->path || strlen(limits->path) >= sizeof machine->state->cgroups->path)
        return NVML_ERROR_INVALID_ARGUMENT;
    return access(limits->path, F_OK) == 0 ? NVML_SUCCESS : NVML_ERROR_OPERATING_SYSTEM;
}

static nvmlReturn_t store_limits(int card, const struct limits *limits) {
    uint64_t total = machine->state->cards[card].total_bytes;
    if (geteuid() != 0)
        return NVML_ERROR_NO_PERMISSION;
    if (limits->soft_bytes > limits->hard_bytes || limits->soft_bytes > total ||
        (limits->hard_bytes > total && limits->hard_bytes != UINT64_MAX))
        return NVML_ERROR_INVALID_ARGUMENT;
    struct cgroup *cgroup = cgroup_find(machine, limits->path, card, true);
    if (!cgroup)
        return NVML_ERROR_MEMORY;
    cgroup->soft_bytes = limits->soft_bytes;
    cgroup->hard_bytes = limits->hard_bytes;
    return NVML_SUCCESS;
}

static nvmlReturn_t load_limits(int card, struct limits *limits) {
    struct cgroup *cgroup = cgroup_find(machine, limits->path, card, false);
    if (!cgroup)
        return NVML_ERROR_NOT_FOUND;
    limits->soft_bytes = cgroup->soft_bytes;
    limits->hard_bytes = cgroup->hard_bytes;
    limits->used_bytes = cgroup_used(machine, limits->path, card);
    return NVML_SUCCESS;
}

static nvmlReturn_t on_limits(const char *symbol, nvmlDevice_t device, struct limits *limits, bool store) {
    int card = 0;
    nvmlReturn_t result =
        call_begins(symbol) ?: check_initialised() ?: find_card(device, &card) ?: check_limits(limits);
    return call_ends(symbol, result ?: store ? store_limits(card, limits) : load_limits(card, limits));
}

nvmlReturn_t set_limits(nvmlDevice_t device, struct limits *limits) {
    return on_limits("nvmlDeviceSetMemoryLimits_v1", device, limits, true);
}

nvmlReturn_t get_limits(nvmlDevice_t device, struct limits *limits) {
    return on_limits("nvmlDeviceGetMemoryLimits_v1", device, limits, false);
}
