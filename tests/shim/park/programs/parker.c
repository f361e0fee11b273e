/* Keeps a pointer and some bytes on the card. For each byte on stdin it reads them back, by another way to
 * the driver each time. At the end of stdin it tidies up in an exit handler, which with an argument reads
 * first. */
#define _GNU_SOURCE
#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(call)                                                                                           \
    do {                                                                                                     \
        CUresult result = (call);                                                                            \
        if (result) {                                                                                        \
            fprintf(stderr, "%s gave %d\n", #call, result);                                                  \
            _exit(1);                                                                                        \
        }                                                                                                    \
    } while (0)

typedef __typeof__(cuMemcpyDtoH) copier;

static const char mark[] = "as it was left";
static CUdeviceptr first;
static CUstream stream;
static int reads_at_exit;

static CUresult linked(void *to, CUdeviceptr from, size_t bytes) {
    return cuMemcpyDtoH(to, from, bytes);
}

static struct way {
    const char *name;
    copier *copy;
} ways[] = {{"link", linked}, {"address", cuMemcpyDtoH}, {"dlsym", NULL}, {"v1", NULL}, {"v2", NULL}};

static void check(const struct way *way) {
    CUdeviceptr second;
    char found[sizeof mark];
    MUST(way->copy(&second, first, sizeof second));
    MUST(way->copy(found, second, sizeof found));
    printf("%s: %s\n", way->name, found);
    fflush(stdout);
}

static void tidy(void) {
    MUST(cuCtxSynchronize());
    MUST(cuStreamDestroy(stream));
    if (reads_at_exit)
        check(&ways[0]);
    MUST(cuMemFree(first));
    MUST(cuDevicePrimaryCtxRelease(0));
}

static const char *home_of(void *function) {
    Dl_info found;
    return dladdr(function, &found) && strstr(found.dli_fname, "libgpuquota-") ? "shim" : "driver";
}

int main(int count, char **arguments) {
    (void)arguments;
    reads_at_exit = count > 1;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    PFN_cuGetProcAddress_v11030 v1 = dlsym(driver, "cuGetProcAddress");
    ways[2].copy = dlsym(driver, "cuMemcpyDtoH_v2");
    MUST(v1("cuMemcpyDtoH", (void **)&ways[3].copy, 12000, 0));
    MUST(cuGetProcAddress("cuMemcpyDtoH", (void **)&ways[4].copy, 12000, 0, NULL));

    CUcontext context;
    CUdeviceptr second;
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&context, 0));
    MUST(cuCtxSetCurrent(context));
    MUST(cuStreamCreate(&stream, 0));
    MUST(cuMemAlloc(&first, 1 << 30));
    MUST(cuMemAlloc(&second, sizeof mark));
    MUST(cuMemcpyHtoD(first, &second, sizeof second));
    MUST(cuMemcpyHtoD(second, mark, sizeof mark));
    printf("%s %s %s %s\n", home_of(ways[1].copy), home_of(ways[2].copy), home_of(ways[3].copy),
           home_of(ways[4].copy));
    fflush(stdout);
    for (int byte; (byte = getchar()) != EOF;)
        check(&ways[byte - '0']);
    atexit(tidy); /* after every handler of the shim's, so that it runs before them */
    return 0;
}
