/* The cards that this process sees, and what they say of themselves. */
#include "entry.h"

#include <stdio.h>

static int card_in_cuda_order(int position) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    if (SWITCH(CUDA_ORDER) == CUDA_ORDER_REVERSED && !(order && strcmp(order, "PCI_BUS_ID") == 0))
        position = open_card_count(driver.machine) - 1 - position;
    return card_with_number(driver.machine, position);
}

/* An entry of CUDA_VISIBLE_DEVICES is an index, or enough of a UUID to be unique. Otherwise -1. */
static int card_named(const char *entry, size_t length) {
    int count = driver.machine->state->card_count, found = -1;
    if (strncmp(entry, "GPU-", 4) != 0) {
        char *end;
        long position = strtol(entry, &end, 10);
        return end > entry && position >= 0 && position < count ? card_in_cuda_order(position) : -1;
    }
    for (int card = 0; card < count; card++) {
        char uuid[41];
        card_uuid_text(driver.machine, card, uuid);
        if (card_number(driver.machine, card) >= 0 && strncmp(uuid, entry, length) == 0) {
            if (found >= 0)
                return -1;
            found = card;
        }
    }
    return found;
}

CUresult devices_choose(void) {
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    driver.device_count = 0;
    for (int position = 0; !entry && position < open_card_count(driver.machine); position++)
        driver.cards[driver.device_count++] = card_in_cuda_order(position);
    while (entry) { /* the list ends at its first bad entry */
        size_t length = strcspn(entry, ",");
        int card = card_named(entry, length);
        if (card < 0)
            break;
        if (device_of_card(card) >= 0)
            return CUDA_ERROR_INVALID_DEVICE;
        driver.cards[driver.device_count++] = card;
        entry = entry[length] ? entry + length + 1 : NULL;
    }
    return driver.device_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

static bool has_another_user(int card) {
    struct state *state = driver.machine->state;
    processes_sweep(driver.machine);
    for (int index = 0; index < state->processes_seen; index++) {
        uint64_t id = state->processes[index].id;
        if (id && !(id & STARTING) && id != driver.process && state->accounts[card][index].contexts > 0)
            return true;
    }
    return false;
}

CUresult card_admits_context(int card) {
    if (card_is(driver.machine, card, SWITCH_NO_PERMISSION))
        return CUDA_ERROR_NOT_PERMITTED;
    if (SWITCH(LOST_GPU) == card || card_is(driver.machine, card, SWITCH_PROHIBITED))
        return CUDA_ERROR_DEVICE_UNAVAILABLE;
    /* Under MPS the one process is the server. */
    bool only_one =
        card_is(driver.machine, card, SWITCH_EXCLUSIVE) && !card_is(driver.machine, card, SWITCH_MPS);
    return only_one && has_another_user(card) ? CUDA_ERROR_DEVICE_UNAVAILABLE : CUDA_SUCCESS;
}

CUresult device_check(CUdevice device) {
    return device >= 0 && device < driver.device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUdevice device_of_card(int card) {
    for (CUdevice device = 0; device < driver.device_count; device++)
        if (driver.cards[device] == card)
            return device;
    return -1;
}

CUresult card_of_location(const CUmemLocation *location, int *card) {
    REQUIRE(location);
    *card = HOST;
    switch (location->type) {
    case CU_MEM_LOCATION_TYPE_DEVICE:
        TRY(device_check(location->id));
        *card = driver.cards[location->id];
        return CUDA_SUCCESS;
    case CU_MEM_LOCATION_TYPE_HOST_NUMA:
        return location->id == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    case CU_MEM_LOCATION_TYPE_HOST:
        return CUDA_SUCCESS;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUmemLocation location_of_card(int card) {
    if (card == HOST)
        return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_HOST_NUMA};
    return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device_of_card(card)};
}

CUresult access_apply(struct access *access, int home, const CUmemAccessDesc *changes, size_t count) {
    REQUIRE(changes || !count);
    struct access next = *access;
    for (const CUmemAccessDesc *change = changes; count--; change++) {
        int card;
        TRY(card_of_location(&change->location, &card));
        bool reads = change->flags != CU_MEM_ACCESS_FLAGS_PROT_NONE;
        bool writes = change->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        REQUIRE(!reads || writes || change->flags == CU_MEM_ACCESS_FLAGS_PROT_READ);
        if (reads && card != home && home != HOST && (card == HOST || !SWITCH(PEER_ACCESS)))
            return card == HOST ? CUDA_ERROR_NOT_SUPPORTED : CUDA_ERROR_INVALID_DEVICE;
        next.read = reads ? next.read | access_bit(card) : next.read & ~access_bit(card);
        next.write = writes ? next.write | access_bit(card) : next.write & ~access_bit(card);
    }
    *access = next;
    return CUDA_SUCCESS;
}

CUmemAccess_flags access_flags(struct access access, int card) {
    return access.write & access_bit(card)  ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
           : access.read & access_bit(card) ? CU_MEM_ACCESS_FLAGS_PROT_READ
                                            : CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

API_UNLOCKED(cuDeviceGetCount)(int *count) {
    return ANSWER(count, driver.device_count);
}

API_UNLOCKED(cuDeviceGet)(CUdevice *device, int ordinal) {
    return device_check(ordinal) ?: ANSWER(device, ordinal);
}

API(cuDeviceGetName)(char *name, int size, CUdevice device) {
    TRY(device_check(device));
    REQUIRE(name && size > 0);
    card_name(driver.machine, driver.cards[device], name, size);
    return CUDA_SUCCESS;
}

API(cuDeviceGetUuid)(CUuuid *uuid, CUdevice device) {
    TRY(device_check(device));
    REQUIRE(uuid);
    memcpy(uuid->bytes, driver.machine->state->cards[driver.cards[device]].uuid, sizeof uuid->bytes);
    return CUDA_SUCCESS;
}

/* Under MIG this version names the instance, and the first the card. */
API(cuDeviceGetUuid_v2)(CUuuid *uuid, CUdevice device) {
    TRY(sim_cuDeviceGetUuid(uuid, device));
    if (card_is(driver.machine, driver.cards[device], SWITCH_MIG))
        uuid->bytes[0] ^= 0x55;
    return CUDA_SUCCESS;
}

API(cuDeviceGetPCIBusId)(char *address, int size, CUdevice device) {
    TRY(device_check(device));
    REQUIRE(address && size > 0);
    snprintf(address, size, "0000:%02X:00.0", card_pci_bus(driver.cards[device]));
    return CUDA_SUCCESS;
}

API(cuDeviceGetByPCIBusId)(CUdevice *device, const char *address) {
    REQUIRE(address);
    return sim_cuDeviceGet(device, device_of_card(card_at_pci_address(driver.machine, address)));
}

API(cuDeviceTotalMem_v2)(size_t *bytes, CUdevice device) {
    return device_check(device) ?: ANSWER(bytes, ledger_size(driver.machine, driver.cards[device]));
}

API(cuDeviceTotalMem)(unsigned *bytes, CUdevice device) {
    size_t total;
    return sim_cuDeviceTotalMem_v2(&total, device) ?: ANSWER(bytes, MIN(total, UINT_MAX));
}

API(cuMemGetInfo_v2)(size_t *free_bytes, size_t *total_bytes) {
    CURRENT_CONTEXT(context);
    int64_t total = ledger_size(driver.machine, context->card);
    int64_t left = ledger_free(driver.machine, context->card);
    cgroups_narrow(driver.machine, context->card, &left, &total);
    OPTIONAL(free_bytes, MAX(left, 0));
    OPTIONAL(total_bytes, total);
    return CUDA_SUCCESS;
}

API(cuMemGetInfo)(unsigned *free_bytes, unsigned *total_bytes) {
    size_t left, total;
    TRY(sim_cuMemGetInfo_v2(&left, &total));
    OPTIONAL(free_bytes, MIN(left, UINT_MAX));
    OPTIONAL(total_bytes, MIN(total, UINT_MAX));
    return CUDA_SUCCESS;
}

/* Those not listed are 0. */
#define HAS(name, value) [CU_DEVICE_ATTRIBUTE_##name] = value
static const int ATTRIBUTES[CU_DEVICE_ATTRIBUTE_MAX] = {
    HAS(COMPUTE_CAPABILITY_MAJOR, 8),
    HAS(MULTIPROCESSOR_COUNT, MULTIPROCESSORS),
    HAS(MAX_THREADS_PER_MULTIPROCESSOR, THREADS_PER_MULTIPROCESSOR),
    HAS(MAX_BLOCKS_PER_MULTIPROCESSOR, 32),
    HAS(WARP_SIZE, 32),
    HAS(MAX_THREADS_PER_BLOCK, 1024),
    HAS(MAX_BLOCK_DIM_X, 1024),
    HAS(MAX_BLOCK_DIM_Y, 1024),
    HAS(MAX_BLOCK_DIM_Z, 64),
    HAS(MAX_GRID_DIM_X, INT_MAX),
    HAS(MAX_GRID_DIM_Y, 65535),
    HAS(MAX_GRID_DIM_Z, 65535),
    HAS(MAX_REGISTERS_PER_BLOCK, 65536),
    HAS(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536),
    HAS(MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10),
    HAS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 163 << 10),
    HAS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 164 << 10),
    HAS(TOTAL_CONSTANT_MEMORY, 64 << 10),
    HAS(L2_CACHE_SIZE, 4 * MIB),
    HAS(CLOCK_RATE, 1000000),
    HAS(MEMORY_CLOCK_RATE, 1000000),
    HAS(GLOBAL_MEMORY_BUS_WIDTH, 256),
    HAS(MAX_PITCH, INT_MAX),
    HAS(TEXTURE_ALIGNMENT, 512),
    HAS(TEXTURE_PITCH_ALIGNMENT, 32),
    HAS(MAXIMUM_TEXTURE1D_WIDTH, 131072),
    HAS(MAXIMUM_TEXTURE2D_WIDTH, 131072),
    HAS(MAXIMUM_TEXTURE2D_HEIGHT, 65536),
    HAS(MAXIMUM_TEXTURE3D_WIDTH, 16384),
    HAS(MAXIMUM_TEXTURE3D_HEIGHT, 16384),
    HAS(MAXIMUM_TEXTURE3D_DEPTH, 16384),
    HAS(GPU_OVERLAP, 1),
    HAS(ASYNC_ENGINE_COUNT, 2),
    HAS(CONCURRENT_KERNELS, 1),
    HAS(STREAM_PRIORITIES_SUPPORTED, 1),
    HAS(UNIFIED_ADDRESSING, 1),
    HAS(CAN_MAP_HOST_MEMORY, 1),
    HAS(HOST_REGISTER_SUPPORTED, 1),
    HAS(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 1),
    HAS(MANAGED_MEMORY, 1),
    HAS(CONCURRENT_MANAGED_ACCESS, 1),
    HAS(IPC_EVENT_SUPPORTED, 1),
    HAS(DEFERRED_MAPPING_CUDA_ARRAY_SUPPORTED, 1),
    HAS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1),
    HAS(HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1),
    HAS(HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1),
    HAS(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1),
};

API(cuDeviceGetAttribute)(int *value, CUdevice_attribute attribute, CUdevice device) {
    TRY(device_check(device));
    REQUIRE(attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX);
    int card = driver.cards[device];
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
        return ANSWER(value, card_pci_bus(card));
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
        return ANSWER(value, card_is(driver.machine, card, SWITCH_PROHIBITED) ? CU_COMPUTEMODE_PROHIBITED
                             : card_is(driver.machine, card, SWITCH_EXCLUSIVE)
                                 ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS
                                 : CU_COMPUTEMODE_DEFAULT);
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
        return ANSWER(value, card_is(driver.machine, card, SWITCH_INTEGRATED));
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:
        return ANSWER(value, card_is(driver.machine, card, SWITCH_MPS));
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED:
        return ANSWER(value, !(release_lacks & FEATURE_POOLS));
    case CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES:
        return ANSWER(value, !(release_lacks & FEATURE_POOLS) && SWITCH(POOL_IPC) != POOL_IPC_ABSENT
                                 ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                                 : CU_MEM_HANDLE_TYPE_NONE);
    default:
        return ANSWER(value, ATTRIBUTES[attribute]);
    }
}

API(cuDeviceComputeCapability)(int *major, int *minor, CUdevice device) {
    return sim_cuDeviceGetAttribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
               ?: sim_cuDeviceGetAttribute(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
}

API(cuDeviceCanAccessPeer)(int *can, CUdevice device, CUdevice peer) {
    return device_check(device) ?: device_check(peer) ?: ANSWER(can, device != peer && SWITCH(PEER_ACCESS));
}

API(cuDeviceGetP2PAttribute)(int *value, CUdevice_P2PAttribute attribute, CUdevice device, CUdevice peer) {
    TRY(device == peer ? CUDA_ERROR_INVALID_DEVICE : device_check(device) ?: device_check(peer));
    return ANSWER(value, attribute == CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED && SWITCH(PEER_ACCESS));
}
