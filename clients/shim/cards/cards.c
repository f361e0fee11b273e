/* lib/gpuquota-cards: asks the driver which cards its caller has, and what the caller's numbers mean.
 *
 * CUDA reads CUDA_VISIBLE_DEVICES once, and is of no use after a fork. So the caller cannot ask for itself,
 * and runs this with its own variables, cgroup and namespaces. NVML starts much faster than CUDA, and is
 * preferred where it knows the answer.
 *
 *     gpuquota-cards             cards=UUID,...    those that can be opened
 *                                shown=UUID,...    what the numbers in CUDA_VISIBLE_DEVICES stand for
 *     gpuquota-cards UUID,...    their numbers under CUDA_DEVICE_ORDER=PCI_BUS_ID
 *
 * What the driver does not say is left out. */
#include <cuda.h>
#include <dlfcn.h>
#include <nvml.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "link/uuid.h"
#include "wire.h"

enum { PATIENCE_SECONDS = 20 };

/* By number. A card that does not answer has an empty UUID. */
struct cards {
    unsigned count;
    bool has_faulty; /* one of those may be the caller's, and the broker can say what ails it */
    char uuids[WIRE_MAX_GPUS][NVML_DEVICE_UUID_V2_BUFFER_SIZE];
};

/* The library's function of exactly this name. */
#define FIND(name) __typeof__(name) *found_##name = library ? dlsym(library, #name) : NULL

static bool ask_nvml(struct cards *cards) {
    void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
    FIND(nvmlInit_v2);
    FIND(nvmlDeviceGetCount_v2);
    FIND(nvmlDeviceGetHandleByIndex_v2);
    FIND(nvmlDeviceGetUUID);
    unsigned count;
    if (!found_nvmlInit_v2 || !found_nvmlDeviceGetCount_v2 || !found_nvmlDeviceGetHandleByIndex_v2 ||
        !found_nvmlDeviceGetUUID || found_nvmlInit_v2() || found_nvmlDeviceGetCount_v2(&count))
        return false;
    for (; cards->count < count && cards->count < WIRE_MAX_GPUS; cards->count++) {
        nvmlDevice_t device;
        char *uuid = cards->uuids[cards->count];
        nvmlReturn_t result = found_nvmlDeviceGetHandleByIndex_v2(cards->count, &device)
                                  ?: found_nvmlDeviceGetUUID(device, uuid, sizeof *cards->uuids);
        if (result != NVML_SUCCESS)
            *uuid = '\0';
        cards->has_faulty |= result != NVML_SUCCESS && result != NVML_ERROR_NO_PERMISSION;
    }
    return true;
}

static bool ask_cuda(struct cards *cards) {
    void *library = dlopen("libcuda.so.1", RTLD_LAZY);
    FIND(cuInit);
    FIND(cuDeviceGetCount);
    /* The first version names the card, as NVML does, also for a MIG slice of it. */
    CUresult (*get_uuid)(CUuuid *, CUdevice) = library ? dlsym(library, "cuDeviceGetUuid") : NULL;
    int count = 0;
    if (!found_cuInit || !found_cuDeviceGetCount || !get_uuid)
        return false;
    CUresult result = found_cuInit(0) ?: found_cuDeviceGetCount(&count);
    for (; (int)cards->count < count && cards->count < WIRE_MAX_GPUS; cards->count++) {
        CUuuid uuid;
        if (get_uuid(&uuid, (CUdevice)cards->count) == CUDA_SUCCESS)
            uuid_spell((const uint8_t *)uuid.bytes, cards->uuids[cards->count]);
    }
    return result == CUDA_SUCCESS || result == CUDA_ERROR_NO_DEVICE;
}

static void print_list(const char *key, const struct cards *cards) {
    const char *comma = "";
    printf("%s=", key);
    for (unsigned number = 0; number < cards->count; number++)
        if (*cards->uuids[number]) {
            printf("%s%s", comma, cards->uuids[number]);
            comma = ",";
        }
    printf("\n");
    fflush(stdout);
}

static bool has_only_uuids(const char *list) {
    for (; *list; list += strcspn(list, ","), list += *list == ',')
        if (strncmp(list, "GPU-", 4) != 0)
            return false;
    return true;
}

static void list_cards(void) {
    static struct cards nvml, cuda;
    const char *variable = getenv("CUDA_VISIBLE_DEVICES");
    bool has_nvml = ask_nvml(&nvml);
    if (has_nvml && !nvml.has_faulty)
        print_list("cards", &nvml);
    if (variable ? has_only_uuids(variable) : has_nvml)
        return;
    if (variable && nvml.count == 1 && strcmp(variable, "0") == 0) {
        if (!nvml.has_faulty)
            print_list("shown", &nvml);
    } else if (ask_cuda(&cuda))
        print_list(variable ? "shown" : "cards", &cuda);
}

static int number_of(const struct cards *cards, const char *uuid) {
    for (unsigned number = 0; number < cards->count; number++)
        if (strcmp(cards->uuids[number], uuid) == 0)
            return (int)number;
    return -1;
}

/* NVML numbers by bus too, but also counts cards that CUDA leaves out. Then CUDA's numbers are the ones
 * that lead to the job's memory. */
static void number_cards(char *uuids) {
    static struct cards nvml, cuda;
    char numbers[4 * WIRE_MAX_GPUS] = "";
    unsetenv("CUDA_VISIBLE_DEVICES");
    setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID", 1);
    bool has_nvml = ask_nvml(&nvml);
    if (nvml.count == 1)
        cuda = nvml;
    else
        ask_cuda(&cuda);
    size_t length = 0;
    for (char *uuid; (uuid = strsep(&uuids, ","));) {
        int number = number_of(&cuda, uuid), in_nvml = number_of(&nvml, uuid);
        if (number < 0 || length + 4 > sizeof numbers) {
            fprintf(stderr, "gpuquota: CUDA gives %s no number, so CUDA_VISIBLE_DEVICES holds UUIDs.\n", uuid);
            return;
        }
        if (has_nvml && in_nvml != number)
            fprintf(stderr,
                    "gpuquota: warning: CUDA's GPU %d is NVML's GPU %d, and CUDA_VISIBLE_DEVICES has CUDA's number.\n"
                    "          A program that asks NVML will read another card. If it can, use: --device-ids uuid\n",
                    number, in_nvml);
        length += (size_t)sprintf(numbers + length, "%s%d", length ? "," : "", number);
    }
    printf("%s\n", numbers);
}

int main(int count, char **words) {
    signal(SIGALRM, SIG_DFL);
    alarm(PATIENCE_SECONDS); /* a hung driver must not hold up the caller for ever */
    if (count > 1)
        number_cards(words[1]);
    else
        list_cards();
    fflush(stdout);
    _exit(0);
}

/* The C runtime's start-up code would ask for the newest version of this, which old systems lack. */
typedef int starter(void *, int, char **, void *, void *, void *, void *);
starter __libc_start_main, __wrap___libc_start_main;

int __wrap___libc_start_main(void *program, int count, char **words, void *init, void *fini, void *linker_fini,
                             void *stack_end) {
    return __libc_start_main(program, count, words, init, fini, linker_fini, stack_end);
}
