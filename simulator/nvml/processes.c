/* Who uses a card, told as truly or as badly as the switches say. */
#include "library.h"

#include <stdlib.h>
#include <string.h>

enum { PID_LIMIT = 1 << 22, SAMPLE_PROBE_ANSWER = 100, BUSY_FOR_US = 1000000 };

/* As plausible as any, and the last to be given out here. */
static unsigned foreign_pid(int index) {
    return PID_LIMIT - 1 - index;
}

static unsigned mps_server_pid(void) {
    return SWITCH(MPS_SERVER_PID) ?: foreign_pid(MAX_PROCESSES);
}

/* 0: the caller is not told of it. */
static unsigned reported_pid(uint64_t id) {
    struct process *process = &machine->state->processes[index_of(id)];
    pid_t pid = process_pid(machine, id);
    if (SWITCH(NVML_PIDS) == NVML_PIDS_CALLER)
        return pid;
    if (SWITCH(NVML_PIDS) == NVML_PIDS_HOST && process->machine_pid)
        return process->machine_pid;
    if (SWITCH(NVML_PIDS) == NVML_PIDS_SANDBOX)
        return 1;
    return foreign_pid(index_of(id));
}

static unsigned long long reported_bytes(const struct share *share) {
    if (SWITCH(NVML_PROCESS_BYTES) == NVML_PROCESS_BYTES_UNAVAILABLE)
        return NVML_VALUE_NOT_AVAILABLE;
    if (SWITCH(NVML_PROCESS_BYTES) == NVML_PROCESS_BYTES_ZERO)
        return 0;
    int64_t own = share->private_bytes + share->phantom_bytes - share->managed_bytes;
    switch (SWITCH(NVML_CHARGES)) {
    case NVML_CHARGES_OWNER:
        return own + share->owned_bytes;
    case NVML_CHARGES_IMPORTER:
        return own + share->imported_bytes;
    case NVML_CHARGES_BOTH:
        return own + share->owned_bytes + share->imported_bytes - share->inherited_bytes;
    default:
        return own;
    }
}

static bool has_context(int card, int index) {
    uint64_t id = machine->state->processes[index].id;
    return id && !(id & STARTING) && machine->state->accounts[card][index].contexts > 0;
}

/* The longest of the records. Each older one is a start of it. */
struct record {
    unsigned pid;
    unsigned long long used_bytes;
    unsigned gpu_instance, compute_instance;
    unsigned long long protected_bytes;
};

/* With `one_pid`, all are added up under that. */
static nvmlReturn_t list_users(int card, unsigned one_pid, unsigned *count, void *records,
                               size_t record_size) {
    if (!count || (*count && !records))
        return NVML_ERROR_INVALID_ARGUMENT;
    struct share *shares = malloc(MAX_PROCESSES * sizeof *shares);
    if (!shares)
        return NVML_ERROR_MEMORY;
    unsigned room = *count, found = 0;
    unsigned long long sum_bytes = 0;
    int seen = ledger_census(machine, card, shares).share_count;
    for (int index = 0; index < seen && SWITCH(NVML_PROCESS_BYTES) != NVML_PROCESS_BYTES_UNLISTED; index++) {
        if (!shares[index].process || !(has_context(card, index) || ledger_lagging(machine, card, index)))
            continue;
        struct record record = {one_pid ?: reported_pid(shares[index].process),
                                reported_bytes(&shares[index]), ~0U, ~0U, 0};
        if (one_pid && record.used_bytes != (unsigned long long)NVML_VALUE_NOT_AVAILABLE)
            record.used_bytes = sum_bytes += record.used_bytes;
        if (one_pid)
            found = 0; /* the one record is written again */
        if (record.pid && found++ < room)
            memcpy((char *)records + (found - 1) * record_size, &record, record_size);
    }
    free(shares);
    *count = found;
    return found > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

static unsigned sandbox_pid(void) {
    return SWITCH(NVML_PIDS) == NVML_PIDS_SANDBOX;
}

static nvmlReturn_t list_processes(int card, unsigned *count, void *records, size_t record_size) {
    unsigned one_pid = CARD_IS(card, MPS) ? mps_server_pid() : sandbox_pid();
    return check_privilege(card) ?: list_users(card, one_pid, count, records, record_size);
}

static nvmlReturn_t list_mps_clients(int card, unsigned *count, void *records, size_t record_size) {
    if (!CARD_IS(card, MPS))
        return ANSWER(count, 0);
    return check_privilege(card) ?: list_users(card, sandbox_pid(), count, records, record_size);
}

static size_t current_record_size(void) {
    return SWITCH(NVML_WIDE_RECORDS) ? sizeof(struct record) : sizeof(nvmlProcessInfo_t);
}

EXPORT nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device, unsigned *count,
                                                         nvmlProcessInfo_v1_t *records) {
    return ON_DEVICE(device, list_processes(card, count, records, sizeof *records));
}

EXPORT nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t device, unsigned *count,
                                                            nvmlProcessInfo_v2_t *records) {
    return ON_DEVICE(device, list_processes(card, count, records, current_record_size()));
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                     nvmlProcessInfo_t *records) {
    return ON_DEVICE(device, list_processes(card, count, records, current_record_size()));
}

EXPORT nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v2(nvmlDevice_t device, unsigned *count,
                                                               nvmlProcessInfo_v2_t *records) {
    return ON_DEVICE(device, list_mps_clients(card, count, records, current_record_size()));
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                        nvmlProcessInfo_t *records) {
    return ON_DEVICE(device, list_mps_clients(card, count, records, current_record_size()));
}

/* There is no display. */
#define NOBODY(name, record)                                                                                 \
    EXPORT nvmlReturn_t name(nvmlDevice_t device, unsigned *count, record *records) {                        \
        (void)records;                                                                                       \
        return ON_DEVICE(device, ANSWER(count, 0));                                                          \
    }

NOBODY(nvmlDeviceGetGraphicsRunningProcesses, nvmlProcessInfo_v1_t)
NOBODY(nvmlDeviceGetGraphicsRunningProcesses_v2, nvmlProcessInfo_v2_t)
NOBODY(nvmlDeviceGetGraphicsRunningProcesses_v3, nvmlProcessInfo_t)

/* When it last worked on the card, or 0. */
static uint64_t worked_at_us(int card, int index) {
    if (!has_context(card, index))
        return 0;
    return machine->state->processes[index].busy ? now_us()
                                                 : machine->state->accounts[card][index].worked_at_us;
}

/* Whom a process's work is put down to, or 0. */
static unsigned sampled_pid(int card, int index) {
    if (SWITCH(UTILIZATION) == UTILIZATION_EMPTY)
        return 0;
    if (SWITCH(UTILIZATION) == UTILIZATION_FOREIGN)
        return foreign_pid(index);
    return CARD_IS(card, MPS) ? mps_server_pid() : reported_pid(machine->state->processes[index].id);
}

static bool has_utilization(int card) {
    return SWITCH(UTILIZATION) != UTILIZATION_UNSUPPORTED && !CARD_IS(card, MIG);
}

static nvmlReturn_t list_samples(int card, nvmlProcessUtilizationSample_t *samples, unsigned *count,
                                 uint64_t since_us) {
    if (!has_utilization(card))
        return NVML_ERROR_NOT_SUPPORTED;
    if (!count)
        return NVML_ERROR_INVALID_ARGUMENT;
    unsigned room = samples ? *count : 0, found = 0;
    processes_sweep(machine);
    if (SWITCH(UTILIZATION) == UTILIZATION_GARBAGE && found++ < room)
        samples[0] =
            (nvmlProcessUtilizationSample_t){.pid = ~0U - 7, .timeStamp = ~0ULL >> 1, .smUtil = 54321};
    for (int index = 0; index < machine->state->processes_seen; index++) {
        uint64_t at_us = worked_at_us(card, index);
        unsigned pid = at_us > since_us ? sampled_pid(card, index) : 0;
        if (pid && found++ < room)
            samples[found - 1] = (nvmlProcessUtilizationSample_t){pid, at_us, .smUtil = 50, .memUtil = 10};
    }
    if (!room || found > room) {
        *count = found > SAMPLE_PROBE_ANSWER ? found : SAMPLE_PROBE_ANSWER;
        return NVML_ERROR_INSUFFICIENT_SIZE;
    }
    *count = found;
    return found ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *samples,
                                             unsigned *count, unsigned long long since_us) {
    return ON_DEVICE(device, list_samples(card, samples, count, since_us));
}

static nvmlReturn_t read_rates(int card, nvmlUtilization_t *rates) {
    if (!has_utilization(card))
        return NVML_ERROR_NOT_SUPPORTED;
    nvmlUtilization_t found = {0, 0};
    uint64_t since_us = now_us() - BUSY_FOR_US;
    processes_sweep(machine);
    for (int index = 0; index < machine->state->processes_seen; index++)
        if (worked_at_us(card, index) > since_us)
            found = (nvmlUtilization_t){.gpu = 50, .memory = 10};
    return ANSWER(rates, found);
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
    return ON_DEVICE(device, read_rates(card, rates));
}
