/* Arrays and mipmapped arrays. Rows are padded, so one costs more than its elements. */
#include "driver.h"

enum { ROW_ALIGNMENT = 512, ROWS_PER_TILE = 8, MAX_EXTENT = 131072, MAX_LEVELS = 18 };

struct CUarray_st {
    CUDA_ARRAY3D_DESCRIPTOR shape;
    size_t row_bytes, pitch, rows, layers;
    struct place place; /* no memory while its mapping is deferred */
    CUmemGenericAllocationHandle bound_to;
    bool is_level;
};

struct CUmipmappedArray_st {
    struct memory *memory;
    size_t bytes;
    unsigned level_count;
    struct CUarray_st levels[MAX_LEVELS];
};

static size_t channel_bytes(CUarray_format format) {
    switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
        return 1;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
        return 2;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
        return 4;
    default:
        return 0;
    }
}

static CUresult check_shape(const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    REQUIRE(shape && shape->Format && shape->Width && MAX(shape->Width, shape->Height) <= MAX_EXTENT);
    REQUIRE(shape->Depth <= 16384 && (shape->Height || !shape->Depth || shape->Flags & CUDA_ARRAY3D_LAYERED));
    REQUIRE(shape->NumChannels == 1 || shape->NumChannels == 2 || shape->NumChannels == 4);
    if (channel_bytes(shape->Format) && !(shape->Flags & CUDA_ARRAY3D_SPARSE))
        return CUDA_SUCCESS;
    say("sparse arrays, and those of packed or compressed formats, are not simulated");
    return CUDA_ERROR_NOT_SUPPORTED;
}

static struct CUarray_st lay_out(CUDA_ARRAY3D_DESCRIPTOR shape) {
    size_t row_bytes = shape.Width * shape.NumChannels * channel_bytes(shape.Format);
    return (struct CUarray_st){shape, row_bytes, round_up(row_bytes, ROW_ALIGNMENT),
                               .rows = shape.Height ? round_up(shape.Height, ROWS_PER_TILE) : 1,
                               .layers = shape.Depth ?: 1};
}

static size_t bytes_of(const struct CUarray_st *array) {
    return array->pitch * array->rows * array->layers;
}

static size_t cost_of(size_t bytes) {
    return bytes > PAGE_BYTES / 2 ? round_up(bytes, PAGE_BYTES) : bytes;
}

static CUresult back(struct memory **memory, CUcontext context, unsigned flags, size_t bytes) {
    *memory = NULL;
    TRY(capture_check_unsafe());
    return flags & CUDA_ARRAY3D_DEFERRED_MAPPING ? CUDA_SUCCESS
                                                 : memory_create(memory, context->card, cost_of(bytes));
}

static void destroy_array(void *handle) {
    CUarray array = handle;
    handle_remove(array);
    if (array->bound_to)
        physical_unbind(array->bound_to);
    else if (array->place.memory)
        memory_release(array->place.memory);
    free(array);
}

API(cuArray3DCreate_v2)(CUarray *created, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    CURRENT_CONTEXT(context);
    REQUIRE(created);
    TRY(check_shape(shape));
    struct CUarray_st array = lay_out(*shape);
    TRY(back(&array.place.memory, context, shape->Flags, bytes_of(&array)));
    *created = memcpy(zeroed(sizeof array), &array, sizeof array);
    handle_add_to(context->owner, *created, HANDLE_ARRAY, destroy_array);
    return CUDA_SUCCESS;
}

API(cuArrayCreate_v2)(CUarray *created, const CUDA_ARRAY_DESCRIPTOR *flat) {
    REQUIRE(flat);
    CUDA_ARRAY3D_DESCRIPTOR shape = {flat->Width, flat->Height, 0, flat->Format, flat->NumChannels, 0};
    return sim_cuArray3DCreate_v2(created, &shape);
}

API(cuArrayDestroy)(CUarray array) {
    if (thread.context)
        streams_finish(thread.context->owner);
    CHECK_HANDLE(array, HANDLE_ARRAY);
    REQUIRE(!array->is_level);
    destroy_array(array);
    return CUDA_SUCCESS;
}

API(cuArray3DGetDescriptor_v2)(CUDA_ARRAY3D_DESCRIPTOR *shape, CUarray array) {
    CHECK_HANDLE(array, HANDLE_ARRAY);
    return ANSWER(shape, array->shape);
}

API(cuArrayGetDescriptor_v2)(CUDA_ARRAY_DESCRIPTOR *flat, CUarray array) {
    CHECK_HANDLE(array, HANDLE_ARRAY);
    CUDA_ARRAY3D_DESCRIPTOR shape = array->shape;
    REQUIRE(!shape.Depth);
    return ANSWER(flat,
                  ((CUDA_ARRAY_DESCRIPTOR){shape.Width, shape.Height, shape.Format, shape.NumChannels}));
}

/* Only an array whose mapping is deferred can be asked. */
static CUresult requirements(CUDA_ARRAY_MEMORY_REQUIREMENTS *needs, CUarray array, size_t bytes,
                             CUdevice device) {
    TRY(device_check(device));
    REQUIRE(array->shape.Flags & CUDA_ARRAY3D_DEFERRED_MAPPING);
    return ANSWER(needs, ((CUDA_ARRAY_MEMORY_REQUIREMENTS){.size = bytes, .alignment = 64 << 10}));
}

API(cuArrayGetMemoryRequirements)(CUDA_ARRAY_MEMORY_REQUIREMENTS *needs, CUarray array, CUdevice device) {
    CHECK_HANDLE(array, HANDLE_ARRAY);
    return requirements(needs, array, bytes_of(array), device);
}

static CUresult rebind(const CUarrayMapInfo *change) {
    if (change->resourceType != CU_RESOURCE_TYPE_ARRAY) {
        say("mapping memory into a mipmapped array is not simulated");
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    CUarray array = change->resource.array;
    CHECK_HANDLE(array, HANDLE_ARRAY);
    REQUIRE(array->shape.Flags & CUDA_ARRAY3D_DEFERRED_MAPPING && !array->is_level);
    bool maps = change->memOperationType == CU_MEM_OPERATION_TYPE_MAP;
    struct place place = {0};
    if (maps)
        TRY(physical_bind(change->memHandle.memHandle, change->offset, bytes_of(array), &place));
    if (array->bound_to)
        physical_unbind(array->bound_to);
    array->bound_to = maps ? change->memHandle.memHandle : 0;
    array->place = place;
    return CUDA_SUCCESS;
}

API(cuMemMapArrayAsync)(CUarrayMapInfo *changes, unsigned count, CUstream stream) {
    REQUIRE(changes && count);
    TRY(sim_cuStreamSynchronize(stream));
    for (unsigned at = 0; at < count; at++)
        TRY(rebind(&changes[at]));
    return CUDA_SUCCESS;
}

CUresult array_locate(CUarray array, size_t x_bytes, size_t y, size_t z, size_t bytes, struct place *place) {
    CHECK_HANDLE(array, HANDLE_ARRAY);
    REQUIRE(array->place.memory && y < (array->shape.Height ?: 1) && z < array->layers);
    REQUIRE(bytes <= array->row_bytes && x_bytes <= array->row_bytes - bytes);
    *place = array->place;
    place->offset += (z * array->rows + y) * array->pitch + x_bytes;
    return CUDA_SUCCESS;
}

static void destroy_mipmap(void *handle) {
    CUmipmappedArray mipmap = handle;
    handle_remove(mipmap);
    for (unsigned level = 0; level < mipmap->level_count; level++)
        handle_remove(&mipmap->levels[level]);
    if (mipmap->memory)
        memory_release(mipmap->memory);
    free(mipmap);
}

static size_t halved(size_t extent) {
    return extent > 1 ? extent / 2 : extent;
}

API(cuMipmappedArrayCreate)(CUmipmappedArray *created, const CUDA_ARRAY3D_DESCRIPTOR *top, unsigned levels) {
    CURRENT_CONTEXT(context);
    REQUIRE(created);
    TRY(check_shape(top));
    struct CUmipmappedArray_st wanted = {0};
    bool has_layers = top->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    for (CUDA_ARRAY3D_DESCRIPTOR shape = *top; wanted.level_count < MAX(levels, 1);) {
        struct CUarray_st *level = &wanted.levels[wanted.level_count++];
        *level = lay_out(shape);
        level->is_level = true;
        level->place.offset = wanted.bytes;
        wanted.bytes += bytes_of(level);
        if (MAX(shape.Width, shape.Height) == 1 && (has_layers || shape.Depth <= 1))
            break;
        shape.Width = halved(shape.Width);
        shape.Height = halved(shape.Height);
        shape.Depth = has_layers ? shape.Depth : halved(shape.Depth);
    }
    TRY(back(&wanted.memory, context, top->Flags, wanted.bytes));
    CUmipmappedArray mipmap = *created = memcpy(zeroed(sizeof wanted), &wanted, sizeof wanted);
    handle_add_to(context->owner, mipmap, HANDLE_MIPMAP, destroy_mipmap);
    for (unsigned level = 0; level < mipmap->level_count; level++) {
        mipmap->levels[level].place.memory = mipmap->memory;
        handle_add(&mipmap->levels[level], HANDLE_ARRAY);
    }
    return CUDA_SUCCESS;
}

API(cuMipmappedArrayGetLevel)(CUarray *array, CUmipmappedArray mipmap, unsigned level) {
    CHECK_HANDLE(mipmap, HANDLE_MIPMAP);
    REQUIRE(level < mipmap->level_count);
    return ANSWER(array, &mipmap->levels[level]);
}

API(cuMipmappedArrayGetMemoryRequirements)(CUDA_ARRAY_MEMORY_REQUIREMENTS *needs, CUmipmappedArray mipmap,
                                           CUdevice device) {
    CHECK_HANDLE(mipmap, HANDLE_MIPMAP);
    return requirements(needs, &mipmap->levels[0], mipmap->bytes, device);
}

API(cuMipmappedArrayDestroy)(CUmipmappedArray mipmap) {
    if (thread.context)
        streams_finish(thread.context->owner);
    CHECK_HANDLE(mipmap, HANDLE_MIPMAP);
    destroy_mipmap(mipmap);
    return CUDA_SUCCESS;
}
