/* For each line "name version flags" of stdin, prints what each way of looking it up answers.
 * An address is shown as the file that holds it, and the exported name that dlsym gives it for.
 * The arguments are all the names that the driver exports. */
#define _GNU_SOURCE
#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#define MAX_EXPORTS 4096
#define UNTOUCHED ((void *)1)

static char **names;
static void *addresses[MAX_EXPORTS];

static void show(void *address) {
    Dl_info info;
    if (!address || address == UNTOUCHED) {
        printf(address ? " untouched" : " null");
        return;
    }
    size_t i = 0;
    while (names[i] && addresses[i] != address)
        i++;
    printf(" %s:", dladdr(address, &info) && strstr(info.dli_fname, "libgpuquota-") ? "shim" : "driver");
    printf("%s", names[i] ? names[i] : "unexported");
}

int resolve(char **exports) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver)
        return fprintf(stderr, "%s\n", dlerror());
    names = exports;
    for (size_t i = 0; names[i]; i++)
        addresses[i] = dlsym(driver, names[i]);
    PFN_cuGetProcAddress_v11030 v1 = dlsym(driver, "cuGetProcAddress");
    PFN_cuGetProcAddress_v12000 v2 = dlsym(driver, "cuGetProcAddress_v2");
    char name[128];
    int version, flags;
    while (scanf("%127s %d %d", name, &version, &flags) == 3) {
        void *function = UNTOUCHED;
        CUdriverProcAddressQueryResult status = 99;
        printf("%s %d %d", name, version, flags);
        show(dlsym(driver, name));
        if (v1) {
            printf(" v1=%d", v1(name, &function, version, flags));
            show(function);
        }
        if (v2) {
            function = UNTOUCHED;
            printf(" v2=%d", v2(name, &function, version, flags, &status));
            printf(",%d", status);
            show(function);
        }
        printf("\n");
    }
    return fflush(stdout);
}

int main(int count, char **arguments) {
    (void)count;
    return resolve(arguments + 1);
}
