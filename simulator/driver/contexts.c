/* Contexts, each thread's stack of them, their limits and their peers. */
#include "driver.h"

static CUcontext all_contexts, primaries[MAX_GPUS];

static const size_t DEFAULT_LIMITS[CU_LIMIT_MAX] = {
    [CU_LIMIT_STACK_SIZE] = 1024,
    [CU_LIMIT_PRINTF_FIFO_SIZE] = MIB,
    [CU_LIMIT_MALLOC_HEAP_SIZE] = 8 * MIB,
    [CU_LIMIT_DEV_RUNTIME_SYNC_DEPTH] = 2,
    [CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT] = 2048,
    [CU_LIMIT_MAX_L2_FETCH_GRANULARITY] = 64,
};

/* What each unit above the default takes from the card. */
static const size_t LIMIT_UNIT_BYTES[CU_LIMIT_MAX] = {
    [CU_LIMIT_STACK_SIZE] = MULTIPROCESSORS * THREADS_PER_MULTIPROCESSOR,
    [CU_LIMIT_PRINTF_FIFO_SIZE] = 1,
    [CU_LIMIT_MALLOC_HEAP_SIZE] = 1,
    [CU_LIMIT_DEV_RUNTIME_SYNC_DEPTH] = 128 * MIB,
    [CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT] = 8192,
};

CUcontext context_new(CUdevice device) {
    CUcontext context = zeroed(sizeof *context);
    context->device = device;
    context->card = driver.cards[device];
    context->owner = context;
    context->next = all_contexts;
    handle_add(context, HANDLE_CONTEXT);
    return all_contexts = context;
}

CUresult context_start(CUcontext context, size_t bytes) {
    TRY(card_admits_context(context->card));
    TRY(memory_create(&context->memory, context->card, bytes));
    own_account(context->card)->contexts++;
    memcpy(context->limits, DEFAULT_LIMITS, sizeof DEFAULT_LIMITS);
    context->id = machine_serial(driver.machine);
    context->legacy_stream = stream_new(context, CU_STREAM_DEFAULT);
    context->peers = 0;
    context->fault = CUDA_SUCCESS;
    context->alive = true;
    return CUDA_SUCCESS;
}

/* Memory from pools, cuMemCreate and graphs belongs to no context, and stays. */
void context_end(CUcontext context) {
    streams_finish(context);
    if (!atomic_exchange(&context->alive, false))
        return;
    streams_end(context);
    handles_end(context);
    regions_end(context);
    blocks_end(context);
    memory_release(context->memory);
    own_account(context->card)->contexts--;
    pools_settle();
}

CUresult context_named(CUcontext *context) {
    if (*context && !handle_is(*context, HANDLE_CONTEXT))
        return CUDA_ERROR_INVALID_CONTEXT;
    return context_check(*context = *context ?: thread.context);
}

static CUresult primary_of(CUdevice device, CUcontext *context) {
    TRY(device_check(device));
    *context = primaries[device] = primaries[device] ?: context_new(device);
    return CUDA_SUCCESS;
}

API(cuDevicePrimaryCtxRetain)(CUcontext *retained, CUdevice device) {
    CUcontext context;
    REQUIRE(retained);
    TRY(primary_of(device, &context));
    if (!context->alive)
        TRY(context_start(context, SWITCH(CONTEXT_BYTES)));
    context->retains++;
    return ANSWER(retained, context);
}

API_ALIAS(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2)
API(cuDevicePrimaryCtxRelease_v2)(CUdevice device) {
    CUcontext context;
    TRY(primary_of(device, &context));
    if (!context->retains)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (--context->retains == 0)
        context_end(context);
    return CUDA_SUCCESS;
}

/* Those who retained it must still release it. */
API_ALIAS(cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset_v2)
API(cuDevicePrimaryCtxReset_v2)(CUdevice device) {
    CUcontext context;
    TRY(primary_of(device, &context));
    context_end(context);
    return CUDA_SUCCESS;
}

API_ALIAS(cuDevicePrimaryCtxSetFlags, cuDevicePrimaryCtxSetFlags_v2)
API(cuDevicePrimaryCtxSetFlags_v2)(CUdevice device, unsigned flags) {
    CUcontext context;
    TRY(primary_of(device, &context));
    REQUIRE(!(flags & ~CU_CTX_FLAGS_MASK));
    context->flags = flags;
    return CUDA_SUCCESS;
}

API(cuDevicePrimaryCtxGetState)(CUdevice device, unsigned *flags, int *active) {
    CUcontext context;
    return primary_of(device, &context) ?: ANSWER(flags, context->flags) ?: ANSWER(active, context->alive);
}

static void push(CUcontext context) {
    if (thread.context)
        thread.beneath[thread.depth++] = thread.context;
    thread.context = context;
}

static void pop(void) {
    thread.context = thread.depth ? thread.beneath[--thread.depth] : NULL;
}

API_ALIAS(cuCtxCreate, cuCtxCreate_v2)
API(cuCtxCreate_v2)(CUcontext *created, unsigned flags, CUdevice device) {
    TRY(device_check(device));
    REQUIRE(created && !(flags & ~CU_CTX_FLAGS_MASK) && thread.depth < MAX_NESTING);
    CUcontext context = context_new(device);
    context->flags = flags;
    TRY(context_start(context, SWITCH(CONTEXT_BYTES)));
    push(context);
    return ANSWER(created, context);
}

API(cuCtxCreate_v3)(CUcontext *created, CUexecAffinityParam *affinities, int count, unsigned flags,
                    CUdevice device) {
    REQUIRE(count == 0 || (count > 0 && affinities));
    return count ? CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY : sim_cuCtxCreate_v2(created, flags, device);
}

API(cuCtxCreate_v4)(CUcontext *created, CUctxCreateParams *parameters, unsigned flags, CUdevice device) {
    CUctxCreateParams given = parameters ? *parameters : (CUctxCreateParams){0};
    if (given.cigParams)
        return CUDA_ERROR_NOT_SUPPORTED;
    return sim_cuCtxCreate_v3(created, given.execAffinityParams, given.numExecAffinityParams, flags, device);
}

API_ALIAS(cuCtxDestroy, cuCtxDestroy_v2)
API(cuCtxDestroy_v2)(CUcontext context) {
    REQUIRE(context);
    if (!handle_is(context, HANDLE_CONTEXT) || !context->alive || context == primaries[context->device] ||
        context->owner != context)
        return CUDA_ERROR_INVALID_CONTEXT;
    context_end(context);
    if (thread.context == context)
        pop();
    return CUDA_SUCCESS;
}

API(cuCtxAttach)(CUcontext *attached, unsigned flags) {
    CURRENT_CONTEXT(context);
    REQUIRE(attached && !flags);
    context->attachments++;
    return ANSWER(attached, context);
}

API(cuCtxDetach)(CUcontext context) {
    if (!context || context != thread.context)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (!context->attachments)
        return sim_cuCtxDestroy_v2(context);
    context->attachments--;
    return CUDA_SUCCESS;
}

API_ALIAS(cuCtxPushCurrent, cuCtxPushCurrent_v2)
API(cuCtxPushCurrent_v2)(CUcontext context) {
    REQUIRE(context && thread.depth < MAX_NESTING);
    if (!handle_is(context, HANDLE_CONTEXT))
        return CUDA_ERROR_INVALID_CONTEXT;
    push(context);
    return CUDA_SUCCESS;
}

API_ALIAS(cuCtxPopCurrent, cuCtxPopCurrent_v2)
API_UNLOCKED(cuCtxPopCurrent_v2)(CUcontext *popped) {
    if (!thread.context)
        return CUDA_ERROR_INVALID_CONTEXT;
    OPTIONAL(popped, thread.context);
    pop();
    return CUDA_SUCCESS;
}

API(cuCtxSetCurrent)(CUcontext context) {
    if (context && !handle_is(context, HANDLE_CONTEXT))
        return CUDA_ERROR_INVALID_CONTEXT;
    if (context)
        thread.context = context;
    else
        pop();
    return CUDA_SUCCESS;
}

API_UNLOCKED(cuCtxGetCurrent)(CUcontext *context) {
    return ANSWER(context, thread.context);
}

API_UNLOCKED(cuCtxGetDevice)(CUdevice *device) {
    CUcontext context = thread.context;
    bool answers = context && (context->alive ||
                               (SWITCH(RESET_CONTEXT_HAS_DEVICE) && context == primaries[context->device]));
    return answers ? ANSWER(device, context->device) : context_check(context);
}

API(cuCtxGetDevice_v2)(CUdevice *device, CUcontext context) {
    return context_named(&context) ?: ANSWER(device, context->device);
}

API(cuCtxGetId)(CUcontext context, unsigned long long *id) {
    return context_named(&context) ?: ANSWER(id, context->id);
}

API(cuCtxGetApiVersion)(CUcontext context, unsigned *version) {
    return context_named(&context) ?: ANSWER(version, 3020);
}

API(cuCtxGetFlags)(unsigned *flags) {
    CURRENT_CONTEXT(context);
    return ANSWER(flags, context->flags);
}

API(cuCtxSetFlags)(unsigned flags) {
    CURRENT_CONTEXT(context);
    REQUIRE(!(flags & ~CU_CTX_FLAGS_MASK));
    context->flags = flags;
    return CUDA_SUCCESS;
}

API(cuCtxGetCacheConfig)(CUfunc_cache *config) {
    CURRENT_CONTEXT(context);
    return ANSWER(config, context->cache_config);
}

API(cuCtxSetCacheConfig)(CUfunc_cache config) {
    CURRENT_CONTEXT(context);
    context->cache_config = config;
    return CUDA_SUCCESS;
}

API(cuCtxGetStreamPriorityRange)(int *least, int *greatest) {
    CURRENT_CONTEXT(context);
    OPTIONAL(least, 0);
    OPTIONAL(greatest, -5);
    return CUDA_SUCCESS;
}

API(cuCtxSynchronize_v2)(CUcontext context) {
    TRY(context_named(&context));
    TRY(capture_check_context(context, false));
    streams_finish(context);
    pools_settle();
    return context->fault;
}

API_UNLOCKED(cuCtxSynchronize)(void) {
    if (!driver.unsettled)
        return context_check(thread.context);
    driver_lock();
    CUresult result = sim_cuCtxSynchronize_v2(NULL);
    driver_unlock();
    return result;
}

static size_t limit_bytes(CUlimit limit, size_t value) {
    size_t above = value > DEFAULT_LIMITS[limit] ? value - DEFAULT_LIMITS[limit] : 0, bytes;
    if (__builtin_mul_overflow(above, LIMIT_UNIT_BYTES[limit], &bytes) || bytes > MAX_BYTES)
        return MAX_BYTES;
    return round_up(bytes, PAGE_BYTES);
}

CUresult context_set_limit(CUcontext context, CUlimit limit, size_t value) {
    size_t rest = context->memory->charged - limit_bytes(limit, context->limits[limit]);
    TRY(memory_resize(context->memory, rest + limit_bytes(limit, value)));
    context->limits[limit] = value;
    return CUDA_SUCCESS;
}

API(cuCtxSetLimit)(CUlimit limit, size_t value) {
    CURRENT_CONTEXT(context);
    if ((unsigned)limit > CU_LIMIT_PERSISTING_L2_CACHE_SIZE)
        return CUDA_ERROR_UNSUPPORTED_LIMIT;
    REQUIRE(limit != CU_LIMIT_STACK_SIZE || value <= 512 << 10);
    return capture_check_unsafe() ?: context_set_limit(context, limit, value);
}

API(cuCtxGetLimit)(size_t *value, CUlimit limit) {
    CURRENT_CONTEXT(context);
    return (unsigned)limit < CU_LIMIT_MAX ? ANSWER(value, context->limits[limit])
                                          : CUDA_ERROR_UNSUPPORTED_LIMIT;
}

bool contexts_reach_peers(void) {
    for (CUcontext context = all_contexts; context; context = context->next)
        if (context->alive && context->peers & ~access_bit(context->card))
            return true;
    return false;
}

API(cuCtxEnablePeerAccess)(CUcontext peer, unsigned flags) {
    CURRENT_CONTEXT(context);
    TRY(peer ? context_named(&peer) : CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE(flags == 0);
    if (peer->card == context->card || !SWITCH(PEER_ACCESS))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    if (context->peers & access_bit(peer->card))
        return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    context->peers |= access_bit(peer->card);
    return CUDA_SUCCESS;
}

API(cuCtxDisablePeerAccess)(CUcontext peer) {
    CURRENT_CONTEXT(context);
    TRY(peer ? context_named(&peer) : CUDA_ERROR_INVALID_CONTEXT);
    if (!(context->peers & access_bit(peer->card)))
        return CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
    context->peers &= ~access_bit(peer->card);
    return CUDA_SUCCESS;
}
