/* Reaches the driver as NVIDIA's runtime does, and then in every other way. For each way it prints the
 * result of asking for 8 GiB, the result for 512 MiB, and how many MiB fewer were free after that.
 *
 * argv[1] is this file built with -DPLUGIN: a library that is linked to the driver and to NVML. argv[2] says
 * whether the first look-ups come "before" or "after" cuInit. */
#define _GNU_SOURCE
#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

struct memory {
    unsigned long long total, free, used;
};

#ifdef PLUGIN
int nvmlDeviceGetMemoryInfo(void *device, struct memory *memory);
void *const linked[] = {cuMemAlloc, cuGetProcAddress, nvmlDeviceGetMemoryInfo};
#else

static PFN_cuMemGetInfo_v3020 get_info;
static PFN_cuMemFree_v3020 release;

static void *from_v1(void *resolver, const char *name, int version) {
    void *function = NULL;
    ((PFN_cuGetProcAddress_v11030)resolver)(name, &function, version, 0);
    return function;
}

static void *from_v2(void *resolver, const char *name, int version, int flags) {
    void *function = NULL;
    ((PFN_cuGetProcAddress_v12000)resolver)(name, &function, version, flags, NULL);
    return function;
}

static void ask(const char *way, PFN_cuMemAlloc_v3020 allocate) {
    CUdeviceptr block = 0;
    size_t before = 0, after = 0, total;
    int large = allocate(&block, 8ul << 30);
    if (large == CUDA_SUCCESS)
        release(block);
    get_info(&before, &total);
    int small = allocate(&block, 512ul << 20);
    get_info(&after, &total);
    release(block);
    printf("%s=%d,%d,%zu\n", way, large, small, (before - after) >> 20);
}

static void show_total(const char *way, int (*query)(void *, struct memory *), void *device) {
    struct memory memory = {0};
    query(device, &memory);
    printf("%s=%llu\n", way, memory.total >> 20);
}

int main(int count, char **arguments) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    if (count != 3 || !driver || !nvml)
        return 2;
    if (strcmp(arguments[2], "after") == 0 && ((PFN_cuInit_v2000)dlsym(driver, "cuInit"))(0))
        return 3;
    void *v1 = dlsym(driver, "cuGetProcAddress"), *v2 = dlsym(driver, "cuGetProcAddress_v2");
    void *fetched = from_v2(v2, "cuGetProcAddress", 12000, 0);
    void *first = from_v2(fetched, "cuMemAlloc", 3020, 0);
    get_info = from_v2(fetched, "cuMemGetInfo", 3020, 0);
    release = from_v2(fetched, "cuMemFree", 3020, 0);
    PFN_cuInit_v2000 init = from_v2(fetched, "cuInit", 2000, 0);
    PFN_cuDevicePrimaryCtxRetain_v7000 retain = from_v2(fetched, "cuDevicePrimaryCtxRetain", 7000, 0);
    PFN_cuCtxSetCurrent_v4000 set_current = from_v2(fetched, "cuCtxSetCurrent", 4000, 0);
    CUcontext context;
    if (init(0) || retain(&context, 0) || set_current(context))
        return 3;
    void *device;
    if (((int (*)(void))dlsym(nvml, "nvmlInit_v2"))() ||
        ((int (*)(unsigned, void **))dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2"))(0, &device))
        return 4;

    void **linked = dlsym(dlopen(arguments[1], RTLD_NOW), "linked");
    ask("first", first);
    ask("dlsym", dlsym(driver, "cuMemAlloc_v2"));
    ask("v1", from_v1(v1, "cuMemAlloc", 11030));
    ask("v2", from_v2(v2, "cuMemAlloc", CUDA_VERSION, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM));
    ask("v1_from_v2", from_v1(from_v2(v2, "cuGetProcAddress", 11030, 0), "cuMemAlloc", 11030));
    ask("v2_from_v1", from_v2(from_v1(v1, "cuGetProcAddress", 12000), "cuMemAlloc", 12000, 0));
    ask("link", linked[0]);
    ask("linked_resolver", from_v2(linked[1], "cuMemAlloc", 12000, 0));
    show_total("nvml_dlsym", dlsym(nvml, "nvmlDeviceGetMemoryInfo"), device);
    show_total("nvml_link", linked[2], device);
    Dl_info unhooked;
    dladdr(from_v2(fetched, "cuLaunchKernel", 12000, 0), &unhooked);
    printf("unhooked=%s\n", unhooked.dli_fname);
    return fflush(stdout);
}
#endif
