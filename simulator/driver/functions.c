/* What a program can ask and set about a function. No image is read, so all functions start alike. */
#include "driver.h"

_Static_assert(CU_FUNC_ATTRIBUTE_MAX <= 32, "an attribute is a bit of `changed`");

/* Those not listed are 0. */
static const int DEFAULTS[CU_FUNC_ATTRIBUTE_MAX] = {
    [CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = 1024,
    [CU_FUNC_ATTRIBUTE_NUM_REGS] = 32,
    [CU_FUNC_ATTRIBUTE_PTX_VERSION] = 80,
    [CU_FUNC_ATTRIBUTE_BINARY_VERSION] = 80,
    [CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES] = 48 << 10,
    [CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT] = CU_SHAREDMEM_CARVEOUT_DEFAULT,
};

/* Every card has the same. */
static int card_figure(CUdevice_attribute attribute) {
    int value = 0;
    sim_cuDeviceGetAttribute(&value, attribute, 0);
    return value;
}

static CUresult get(int *value, CUfunction_attribute attribute, const struct attributes *own,
                    const struct attributes *inherited) {
    REQUIRE((unsigned)attribute < CU_FUNC_ATTRIBUTE_MAX);
    if (attribute == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)
        return ANSWER(value, (int)SWITCH(LAUNCH_STACK_BYTES));
    if (own->changed >> attribute & 1)
        return ANSWER(value, own->values[attribute]);
    return inherited ? get(value, attribute, inherited, NULL) : ANSWER(value, DEFAULTS[attribute]);
}

static CUresult set(struct attributes *attributes, CUfunction_attribute attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        REQUIRE(value >= 0 && value <= card_figure(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN));
    else /* the others are read-only, or are about clusters, which the card lacks */
        REQUIRE(attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT && value >= -1 &&
                value <= 100);
    attributes->values[attribute] = value;
    attributes->changed |= 1U << attribute;
    return CUDA_SUCCESS;
}

static CUresult check_preference(CUfunc_cache preference) {
    return (unsigned)preference <= CU_FUNC_CACHE_PREFER_EQUAL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API(cuFuncGetAttribute)(int *value, CUfunction_attribute attribute, CUfunction function) {
    return sim_cuFuncLoad(function) ?: get(value, attribute, &function->attributes, function->inherited);
}

API(cuFuncSetAttribute)(CUfunction function, CUfunction_attribute attribute, int value) {
    return sim_cuFuncLoad(function) ?: set(&function->attributes, attribute, value);
}

API(cuFuncSetCacheConfig)(CUfunction function, CUfunc_cache preference) {
    return sim_cuFuncLoad(function) ?: check_preference(preference);
}

API(cuKernelGetAttribute)(int *value, CUfunction_attribute attribute, CUkernel kernel, CUdevice device) {
    CHECK_HANDLE(kernel, HANDLE_KERNEL);
    return device_check(device) ?: get(value, attribute, &kernel->attributes[device], NULL);
}

API(cuKernelSetAttribute)(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice device) {
    CHECK_HANDLE(kernel, HANDLE_KERNEL);
    return device_check(device) ?: set(&kernel->attributes[device], attribute, value);
}

API(cuKernelSetCacheConfig)(CUkernel kernel, CUfunc_cache preference, CUdevice device) {
    CHECK_HANDLE(kernel, HANDLE_KERNEL);
    return device_check(device) ?: check_preference(preference);
}

API(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)(int *blocks, CUfunction function, int threads,
                                                          size_t shared_bytes, unsigned flags) {
    TRY(function_find(thread.context, &function));
    REQUIRE(threads > 0 && flags <= CU_OCCUPANCY_DISABLE_CACHING_OVERRIDE);
    if (threads > DEFAULTS[CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK])
        return ANSWER(blocks, 0);
    size_t by_threads = THREADS_PER_MULTIPROCESSOR / round_up(threads, 32);
    size_t by_memory =
        card_figure(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) / MAX(shared_bytes, 1);
    size_t most = card_figure(CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR);
    return ANSWER(blocks, MIN(most, MIN(by_threads, by_memory)));
}

API(cuOccupancyMaxActiveBlocksPerMultiprocessor)(int *blocks, CUfunction function, int threads,
                                                 size_t shared_bytes) {
    return sim_cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads, shared_bytes,
                                                                    CU_OCCUPANCY_DEFAULT);
}
