#include "versions.h"

#include <stdio.h>
#include <string.h>

#include "driver.h"

#define MOST_LATER_VERSIONS 3

/* The releases that brought NAME_v2, NAME_v3 and so on, from cudaTypedefs.h. A new hook of a function
 * that has versions needs a row: tests/shim/loader/test_layers.py compares every look-up with the header's. */
static const struct family {
    const char *name;
    int since[MOST_LATER_VERSIONS];
} families[] = {
    {"cuArray3DCreate", {3020}},
    {"cuArrayCreate", {3020}},
    {"cuCtxCreate", {3020, 11040, 12050}},
    {"cuCtxDestroy", {4000}},
    {"cuDevicePrimaryCtxRelease", {11000}},
    {"cuDevicePrimaryCtxReset", {11000}},
    {"cuDeviceTotalMem", {3020}},
    {"cuGetProcAddress", {12000}},
    {"cuGraphAddNode", {12030, 13040}},
    {"cuGraphExecUpdate", {12000}},
    {"cuGraphInstantiate", {11000}},
    {"cuIpcOpenMemHandle", {11000}},
    {"cuMemAlloc", {3020}},
    {"cuMemAllocPitch", {3020}},
    {"cuMemFree", {3020}},
    {"cuMemGetAddressRange", {3020}},
    {"cuMemGetInfo", {3020}},
    {"cuModuleGetGlobal", {3020}},
    {"cuMulticastBindAddr", {13010}},
    {"cuMulticastBindMem", {13010}},
    {"cuStreamBeginCapture", {10010}},
    {"cuStreamDestroy", {4000}},
};

static int number_of(const char *name, int version) {
    int number = 1;
    for (size_t i = 0; i < sizeof families / sizeof *families; i++)
        if (strcmp(families[i].name, name) == 0)
            for (size_t later = 0; later < MOST_LATER_VERSIONS; later++)
                number += families[i].since[later] && families[i].since[later] <= version;
    return number;
}

void versions_symbol(char symbol[SYMBOL_BYTES], const char *name, int version, cuuint64_t flags) {
    char suffix[16] = "";
    int number = number_of(name, version);
    if (number > 1)
        snprintf(suffix, sizeof suffix, "_v%d", number);
    if (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) {
        snprintf(symbol, SYMBOL_BYTES, "%.64s%s_ptsz", name, suffix);
        if (driver_hook_named(symbol))
            return;
    }
    snprintf(symbol, SYMBOL_BYTES, "%.64s%s", name, suffix);
}
