/* Asks for argv[1] bytes through every way to get hold of cuMemAlloc, and prints each result.
 * argv[2] is the real driver's path. */
#define _GNU_SOURCE
#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static size_t bytes;

static void ask(const char *way, void *function) {
    CUdeviceptr pointer;
    int result = function ? (int)((PFN_cuMemAlloc_v3020)function)(&pointer, bytes) : -1;
    printf("%s=%d\n", way, result);
    if (result == CUDA_SUCCESS)
        cuMemFree(pointer);
}

static void *from_library(const char *name, int flags, const char *symbol) {
    void *library = dlopen(name, flags);
    return library ? dlsym(library, symbol) : NULL;
}

static void *from_v1(void *resolver, const char *name, int version, int flags) {
    void *function = NULL;
    ((PFN_cuGetProcAddress_v11030)resolver)(name, &function, version, flags);
    return function;
}

static void *from_v2(void *resolver, const char *name, int version, int flags) {
    void *function = NULL;
    ((PFN_cuGetProcAddress_v12000)resolver)(name, &function, version, flags, NULL);
    return function;
}

int ways(size_t size, const char *path) {
    CUcontext context;
    bytes = size;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context))
        return 1;
    void *v1 = from_library("libcuda.so.1", RTLD_NOW, "cuGetProcAddress");
    void *v2 = from_library("libcuda.so.1", RTLD_NOW, "cuGetProcAddress_v2");
    ask("link", cuMemAlloc);
    ask("default", dlsym(RTLD_DEFAULT, "cuMemAlloc_v2"));
    ask("next", dlsym(RTLD_NEXT, "cuMemAlloc_v2"));
    ask("soname", from_library("libcuda.so.1", RTLD_LAZY, "cuMemAlloc_v2"));
    ask("bare", from_library("libcuda.so", RTLD_NOW | RTLD_GLOBAL, "cuMemAlloc_v2"));
    ask("path", from_library(path, RTLD_NOW | RTLD_DEEPBIND, "cuMemAlloc_v2"));
    ask("origin", from_library("$ORIGIN/renamed.so", RTLD_NOW, "cuMemAlloc_v2"));
    ask("relative", from_library("./renamed.so", RTLD_NOW, "cuMemAlloc_v2"));
    ask("v1", from_v1(v1, "cuMemAlloc", 11030, 0));
    ask("v2", from_v2(v2, "cuMemAlloc", 12000, 0));
    ask("per_thread", from_v2(v2, "cuMemAlloc", 12000, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM));
    ask("v1_from_v2", from_v1(from_v2(v2, "cuGetProcAddress", 11030, 0), "cuMemAlloc", 11030, 0));
    ask("v2_from_v1", from_v2(from_v1(v1, "cuGetProcAddress", 12000, 0), "cuMemAlloc", 12000, 0));
    return fflush(stdout);
}

int main(int count, char **arguments) {
    return count == 3 ? ways(strtoull(arguments[1], NULL, 10), arguments[2]) : 2;
}
