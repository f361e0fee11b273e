/* Code. Any image loads and has every function, at the costs that the switches set. None can run. */
#include "driver.h"

#include <unistd.h>

enum { GLOBAL_BYTES = 256 };

struct CUmod_st {
    CUcontext context;
    struct memory *memory;
    CUfunction functions;
    struct region *global; /* every name stands for this one variable */
    CUlibrary library;
    CUmodule next; /* of the library */
};

/* It costs nothing until a context uses it. */
struct CUlib_st {
    CUmodule modules;
    CUkernel kernels;
};

static char *copy_of(const char *text) {
    return strcpy(zeroed(strlen(text) + 1), text);
}

static void unload(void *handle) {
    CUmodule module = handle;
    for (CUmodule *link = module->library ? &module->library->modules : NULL; link; link = &(*link)->next)
        if (*link == module) {
            *link = module->next;
            break;
        }
    for (CUfunction function; (function = module->functions); free(function)) {
        module->functions = function->next;
        handle_remove(function);
        free(function->name);
    }
    if (module->global) {
        range_return(module->global->start);
        region_remove(module->global);
    }
    handle_remove(module);
    memory_release(module->memory);
    free(module);
}

static CUresult load(CUmodule *loaded, CUcontext context) {
    struct memory *memory;
    REQUIRE(loaded);
    TRY(memory_create(&memory, context->card, SWITCH(MODULE_BYTES)));
    CUmodule module = *loaded = zeroed(sizeof *module);
    module->context = context->owner;
    module->memory = memory;
    handle_add_to(context->owner, module, HANDLE_MODULE, unload);
    return CUDA_SUCCESS;
}

API_ALIAS(cuModuleLoadFatBinary, cuModuleLoadData)
API(cuModuleLoadData)(CUmodule *module, const void *image) {
    CURRENT_CONTEXT(context);
    REQUIRE(image);
    return load(module, context);
}

API(cuModuleLoadDataEx)(CUmodule *module, const void *image, UNUSED unsigned count,
                        UNUSED CUjit_option *options, UNUSED void **values) {
    return sim_cuModuleLoadData(module, image);
}

static CUresult check_file(const char *path) {
    REQUIRE(path);
    return access(path, R_OK) == 0 ? CUDA_SUCCESS : CUDA_ERROR_FILE_NOT_FOUND;
}

API(cuModuleLoad)(CUmodule *module, const char *path) {
    return check_file(path) ?: sim_cuModuleLoadData(module, path);
}

API(cuModuleUnload)(CUmodule module) {
    CHECK_HANDLE(module, HANDLE_MODULE);
    if (module->library)
        return CUDA_ERROR_NOT_PERMITTED;
    unload(module);
    return CUDA_SUCCESS;
}

API(cuModuleGetLoadingMode)(CUmoduleLoadingMode *mode) {
    return ANSWER(mode, CU_MODULE_LAZY_LOADING);
}

API(cuFuncLoad)(CUfunction function) {
    CHECK_HANDLE(function, HANDLE_FUNCTION);
    struct memory *memory = function->module->memory;
    if (!function->loaded)
        TRY(memory_resize(memory, memory->charged + SWITCH(FUNCTION_BYTES)));
    function->loaded = true;
    return CUDA_SUCCESS;
}

API(cuFuncIsLoaded)(CUfunctionLoadingState *state, CUfunction function) {
    CHECK_HANDLE(function, HANDLE_FUNCTION);
    return ANSWER(state,
                  function->loaded ? CU_FUNCTION_LOADING_STATE_LOADED : CU_FUNCTION_LOADING_STATE_UNLOADED);
}

API(cuModuleGetFunction)(CUfunction *found, CUmodule module, const char *name) {
    CHECK_HANDLE(module, HANDLE_MODULE);
    REQUIRE(found && name);
    CUfunction function = module->functions;
    while (function && strcmp(function->name, name) != 0)
        function = function->next;
    if (!function) {
        function = zeroed(sizeof *function);
        *function = (struct CUfunc_st){module, copy_of(name), .next = module->functions};
        handle_add(module->functions = function, HANDLE_FUNCTION);
    }
    return sim_cuFuncLoad(function) ?: ANSWER(found, function);
}

API(cuFuncGetModule)(CUmodule *module, CUfunction function) {
    CHECK_HANDLE(function, HANDLE_FUNCTION);
    return ANSWER(module, function->module);
}

API(cuFuncGetName)(const char **name, CUfunction function) {
    CHECK_HANDLE(function, HANDLE_FUNCTION);
    return ANSWER(name, function->name);
}

API(cuModuleGetGlobal_v2)(CUdeviceptr *address, size_t *size, CUmodule module, const char *name) {
    CHECK_HANDLE(module, HANDLE_MODULE);
    REQUIRE(name);
    if (!module->global) {
        CUdeviceptr start = range_take(GLOBAL_BYTES, PAGE_BYTES, 0);
        if (!start)
            return CUDA_ERROR_OUT_OF_MEMORY;
        uint32_t own = access_bit(module->memory->card);
        module->global = region_add((struct region){start, GLOBAL_BYTES, REGION_GLOBAL, module->memory->card,
                                                    .place = {module->memory, 0}, .access = {own, own}});
    }
    OPTIONAL(address, module->global->start);
    OPTIONAL(size, GLOBAL_BYTES);
    return CUDA_SUCCESS;
}

API(cuLibraryLoadData)(CUlibrary *library, const void *image, UNUSED CUjit_option *jit_options,
                       UNUSED void **jit_values, UNUSED unsigned jit_count, UNUSED CUlibraryOption *options,
                       UNUSED void **values, UNUSED unsigned count) {
    REQUIRE(library && image);
    handle_add(*library = zeroed(sizeof **library), HANDLE_LIBRARY);
    return CUDA_SUCCESS;
}

API(cuLibraryLoadFromFile)(CUlibrary *library, const char *path, CUjit_option *jit_options, void **jit_values,
                           unsigned jit_count, CUlibraryOption *options, void **values, unsigned count) {
    return check_file(path)
               ?: sim_cuLibraryLoadData(library, path, jit_options, jit_values, jit_count, options, values,
                                        count);
}

API(cuLibraryUnload)(CUlibrary library) {
    CHECK_HANDLE(library, HANDLE_LIBRARY);
    while (library->modules)
        unload(library->modules);
    for (CUkernel kernel; (kernel = library->kernels); free(kernel)) {
        library->kernels = kernel->next;
        handle_remove(kernel);
        free(kernel->name);
    }
    handle_remove(library);
    free(library);
    return CUDA_SUCCESS;
}

static CUresult module_in(CUcontext context, CUlibrary library, CUmodule *found) {
    for (CUmodule module = library->modules; module; module = module->next)
        if (module->context == context->owner)
            return ANSWER(found, module);
    TRY(load(found, context));
    (*found)->library = library;
    (*found)->next = library->modules;
    library->modules = *found;
    return CUDA_SUCCESS;
}

API(cuLibraryGetModule)(CUmodule *module, CUlibrary library) {
    CURRENT_CONTEXT(context);
    CHECK_HANDLE(library, HANDLE_LIBRARY);
    return module_in(context, library, module);
}

API(cuLibraryGetGlobal)(CUdeviceptr *address, size_t *size, CUlibrary library, const char *name) {
    CUmodule module;
    return sim_cuLibraryGetModule(&module, library) ?: sim_cuModuleGetGlobal_v2(address, size, module, name);
}

API(cuLibraryGetKernel)(CUkernel *found, CUlibrary library, const char *name) {
    CHECK_HANDLE(library, HANDLE_LIBRARY);
    REQUIRE(found && name);
    for (CUkernel kernel = library->kernels; kernel; kernel = kernel->next)
        if (strcmp(kernel->name, name) == 0)
            return ANSWER(found, kernel);
    CUkernel kernel = *found = zeroed(sizeof *kernel);
    *kernel = (struct CUkern_st){library, copy_of(name), .next = library->kernels};
    handle_add(library->kernels = kernel, HANDLE_KERNEL);
    return CUDA_SUCCESS;
}

static CUresult function_in(CUcontext context, CUkernel kernel, CUfunction *function) {
    CUmodule module;
    TRY(module_in(context, kernel->library, &module));
    TRY(sim_cuModuleGetFunction(function, module, kernel->name));
    (*function)->inherited = &kernel->attributes[context->device];
    return CUDA_SUCCESS;
}

API(cuKernelGetFunction)(CUfunction *function, CUkernel kernel) {
    CURRENT_CONTEXT(context);
    CHECK_HANDLE(kernel, HANDLE_KERNEL);
    return function_in(context, kernel, function);
}

/* For the stand-in runtime, which has no module to launch from. */
__attribute__((visibility("default"))) bool sim_skips_kernels(void) {
    return driver.machine && SWITCH(KERNELS) == KERNELS_SKIP;
}

static CUresult check_kernels_may_be_skipped(void) {
    static atomic_flag said = ATOMIC_FLAG_INIT;
    if (SWITCH(KERNELS) == KERNELS_SKIP)
        return CUDA_SUCCESS;
    if (!atomic_flag_test_and_set(&said))
        say("it runs no kernels: it only allocates, sets and copies memory");
    return CUDA_ERROR_NO_BINARY_FOR_GPU;
}

CUresult function_find(CUcontext context, CUfunction *function) {
    if (handle_is(*function, HANDLE_KERNEL))
        TRY(context_check(context) ?: function_in(context, (CUkernel)*function, function));
    return sim_cuFuncLoad(*function);
}

/* What a launch does to memory happens, whether or not the launch then fails. */
CUresult kernel_launch(CUstream stream, CUfunction function) {
    CUcontext context = stream->context->owner;
    TRY(function_find(context, &function));
    if ((size_t)SWITCH(LAUNCH_STACK_BYTES) > context->limits[CU_LIMIT_STACK_SIZE])
        TRY(context_set_limit(context, CU_LIMIT_STACK_SIZE, SWITCH(LAUNCH_STACK_BYTES)));
    TRY(check_kernels_may_be_skipped());
    own_account(context->card)->worked_at_us = now_us();
    stream_queue(stream, (struct work){0});
    return CUDA_SUCCESS;
}

static CUresult launch(CUfunction function, CUstream stream) {
    TRY(stream_use(&stream));
    if (stream->capture)
        TRY(check_kernels_may_be_skipped());
    return stream_submit(stream,
                         &(CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_KERNEL, .kernel.func = function});
}

API(cuLaunchCooperativeKernel)(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                               unsigned block_x, unsigned block_y, unsigned block_z,
                               UNUSED unsigned shared_bytes, CUstream stream, UNUSED void **arguments) {
    REQUIRE(grid_x && grid_y && grid_z && block_x && block_y && block_z);
    return launch(function, stream);
}

API(cuLaunchKernel)(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                    unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream,
                    void **arguments, UNUSED void **extra) {
    return sim_cuLaunchCooperativeKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z,
                                         shared_bytes, stream, arguments);
}

API(cuLaunchKernelEx)(const CUlaunchConfig *config, CUfunction function, UNUSED void **arguments,
                      UNUSED void **extra) {
    return config ? launch(function, config->hStream) : CUDA_ERROR_INVALID_VALUE;
}
