/* Starting and stopping NVML, and what it says about the system. */
#include "library.h"

#include <stdio.h>
#include <string.h>

static atomic_int users;
static _Thread_local bool failed_early;

nvmlReturn_t call_begins(const char *symbol) {
    int forced = machine && calls_are_watched(machine) ? faults_apply(machine, symbol, false) : 0;
    failed_early = forced;
    return forced;
}

nvmlReturn_t call_ends(const char *symbol, nvmlReturn_t result) {
    if (failed_early || !machine || !calls_are_watched(machine))
        return result;
    return (nvmlReturn_t)faults_apply(machine, symbol, true) ?: result;
}

nvmlReturn_t check_initialised(void) {
    return users > 0 ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED;
}

nvmlReturn_t copy_text(char *to, unsigned size, const char *text) {
    if (!to)
        return NVML_ERROR_INVALID_ARGUMENT;
    if (strlen(text) >= size)
        return NVML_ERROR_INSUFFICIENT_SIZE;
    strcpy(to, text);
    return NVML_SUCCESS;
}

static nvmlReturn_t start(void) {
    if (!machine)
        return NVML_ERROR_DRIVER_NOT_LOADED;
    users++;
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlInit(void) {
    return ANYTIME(start());
}

nvmlReturn_t nvmlInit_v2(void) {
    return ANYTIME(start());
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    return ANYTIME(start());
}

static nvmlReturn_t stop(void) {
    users--;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown(void) {
    return INITIALISED(stop());
}

static const char *driver_release(void) {
    return SWITCH(DRIVER) == DRIVER_CUDA11 ? "455.45.01" : SWITCH(CGROUP_LIMITS) ? "615.00.01" : "595.00.01";
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size) {
    return INITIALISED(copy_text(version, size, driver_release()));
}

static nvmlReturn_t driver_branch(nvmlSystemDriverBranchInfo_t *info, unsigned size) {
    if (!info)
        return NVML_ERROR_INVALID_ARGUMENT;
    if (info->version != nvmlSystemDriverBranchInfo_v1)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    char text[16];
    snprintf(text, sizeof text, "r%.3s_00", driver_release());
    return copy_text(info->branch, size, text);
}

nvmlReturn_t nvmlSystemGetDriverBranch(nvmlSystemDriverBranchInfo_t *info, unsigned size) {
    return INITIALISED(driver_branch(info, size));
}

nvmlReturn_t nvmlSystemGetNVMLVersion(char *version, unsigned size) {
    char text[32];
    snprintf(text, sizeof text, "%d.%s", NVML_API_VERSION, machine ? driver_release() : "0");
    return ANYTIME(copy_text(version, size, text));
}

static int cuda_version(void) {
    return machine && SWITCH(DRIVER) == DRIVER_CUDA11 ? 11010 : HEADER_CUDA_VERSION;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) {
    return ANYTIME(ANSWER(version, cuda_version()));
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version) {
    return ANYTIME(ANSWER(version, cuda_version()));
}

const char *nvmlErrorString(nvmlReturn_t result) {
    static const char *const texts[] = {
        [NVML_SUCCESS] = "Success",
        [NVML_ERROR_UNINITIALIZED] = "Uninitialized",
        [NVML_ERROR_INVALID_ARGUMENT] = "Invalid Argument",
        [NVML_ERROR_NOT_SUPPORTED] = "Not Supported",
        [NVML_ERROR_NO_PERMISSION] = "Insufficient Permissions",
        [NVML_ERROR_NOT_FOUND] = "Not Found",
        [NVML_ERROR_INSUFFICIENT_SIZE] = "Insufficient Size",
        [NVML_ERROR_DRIVER_NOT_LOADED] = "Driver Not Loaded",
        [NVML_ERROR_TIMEOUT] = "Timeout",
        [NVML_ERROR_FUNCTION_NOT_FOUND] = "Function Not Found",
        [NVML_ERROR_GPU_IS_LOST] = "GPU is lost",
        [NVML_ERROR_OPERATING_SYSTEM] = "The operating system has blocked the request",
        [NVML_ERROR_MEMORY] = "Insufficient Memory",
        [NVML_ERROR_ARGUMENT_VERSION_MISMATCH] = "Argument version mismatch",
    };
    return (size_t)result < sizeof texts / sizeof *texts && texts[result] ? texts[result] : "Unknown Error";
}
