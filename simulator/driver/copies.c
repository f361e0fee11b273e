/* Copies and fills. Every form becomes a graph node's parameters, then one piece of work per span. */
#include "driver.h"

/* Bytes that lie in one region, or in host memory that CUDA does not know. */
struct span {
    struct place place;
    size_t bytes;
    bool pageable, on_host;
};

enum use { READ, WRITE, FILL };

/* A copy engine reaches any block, but a fill runs on the card like a kernel. Memory with access rights
 * of its own needs them in both cases. */
static bool may_touch(const struct region *region, CUcontext context, int card, enum use use) {
    if (region->kind == REGION_BLOCK || region->kind == REGION_IPC)
        return use != FILL || region->card == card || context->peers & access_bit(region->card);
    if (region->kind >= REGION_MANAGED || region_is_managed(region))
        return true;
    if (region_reaches_host(region) && use != FILL) /* a host pool's, which is copied like any host memory */
        return true;
    struct access access = region->kind == REGION_POOLED ? pool_access(region->owner) : region->access;
    return (use == READ ? access.read : access.write) & access_bit(card);
}

static CUresult find_span(struct span *span, CUcontext context, CUmemorytype type, CUdeviceptr address,
                          size_t bytes, enum use use, bool own_card) {
    struct region *region = region_at(address);
    if (!region) {
        REQUIRE(address && type != CU_MEMORYTYPE_DEVICE && (address < BLOCKS_START || address >= RANGES_END));
        *span = (struct span){{NULL, address}, bytes, .pageable = true, .on_host = true};
        return CUDA_SUCCESS;
    }
    size_t offset = address - region->start, left = region->size - offset;
    REQUIRE(bytes <= left || region->kind == REGION_MAPPING); /* only mappings join up */
    REQUIRE(type != CU_MEMORYTYPE_HOST || region->card == HOST || region_is_managed(region));
    bool from_own_side = own_card && region->card != HOST;
    REQUIRE(may_touch(region, context, from_own_side ? region->card : context->card, use));
    if (region->kind == REGION_POOLED)
        TRY(pool_check_touch(region));
    *span = (struct span){{region->place.memory, region->place.offset + offset},
                          MIN(bytes, left),
                          .on_host = region_reaches_host(region)};
    return CUDA_SUCCESS;
}

static CUresult run_copy(struct work *work) {
    return memory_copy(work->to, work->from, work->bytes);
}

static CUresult run_fill(struct work *work) {
    return memory_fill(work->to, work->bytes, work->pattern);
}

/* One side of a three-dimensional copy. */
struct end {
    CUmemorytype type;
    CUdeviceptr address;
    CUarray array;
    size_t x_bytes, y, z, pitch, height;
};
#define END(copy, side)                                                                                      \
    (struct end) {                                                                                           \
        copy->side##MemoryType,                                                                              \
            copy->side##MemoryType == CU_MEMORYTYPE_HOST ? (CUdeviceptr)copy->side##Host                     \
                                                         : copy->side##Device,                               \
            copy->side##Array, copy->side##XInBytes, copy->side##Y, copy->side##Z, copy->side##Pitch,        \
            copy->side##Height                                                                               \
    }

struct position {
    size_t x_bytes, y, z;
};

static CUresult span_of(struct span *span, CUcontext context, struct end end, struct position at,
                        size_t bytes, enum use use, bool own_card) {
    at = (struct position){at.x_bytes + end.x_bytes, at.y + end.y, at.z + end.z};
    if (end.type == CU_MEMORYTYPE_ARRAY) {
        *span = (struct span){.bytes = bytes};
        return array_locate(end.array, at.x_bytes, at.y, at.z, bytes, &span->place);
    }
    CUdeviceptr address = end.address + (at.z * end.height + at.y) * end.pitch + at.x_bytes;
    return find_span(span, context, end.type, address, bytes, use, own_card);
}

/* Walks the copy, and queues it if `stream` is given. Says whether it touches host and pageable memory. */
static CUresult walk(CUstream stream, CUcontext context, const CUDA_MEMCPY_NODE_PARAMS *node, bool *on_host,
                     bool *pageable) {
    const CUDA_MEMCPY3D *copy = &node->copyParams;
    struct end target = END(copy, dst), source = END(copy, src);
    bool own_card = node->flags & COPY_BETWEEN_PEERS;
    size_t width = copy->WidthInBytes;
    REQUIRE(copy->Height <= 1 || ((target.type == CU_MEMORYTYPE_ARRAY || target.pitch >= width) &&
                                  (source.type == CU_MEMORYTYPE_ARRAY || source.pitch >= width)));
    for (struct position at = {0}; at.z < copy->Depth; at.z++)
        for (at.y = 0; at.y < copy->Height; at.y++)
            for (at.x_bytes = 0; at.x_bytes < width;) {
                struct span to, from;
                TRY(span_of(&to, context, target, at, width - at.x_bytes, WRITE, own_card));
                TRY(span_of(&from, context, source, at, width - at.x_bytes, READ, own_card));
                *on_host |= to.on_host || from.on_host;
                *pageable |= to.pageable || from.pageable;
                struct work work = {
                    .run = run_copy, .to = to.place, .from = from.place, .bytes = MIN(to.bytes, from.bytes)};
                if (stream)
                    stream_queue(stream, work);
                at.x_bytes += work.bytes;
            }
    return CUDA_SUCCESS;
}

CUresult queue_copy(CUstream stream, const CUDA_MEMCPY_NODE_PARAMS *node) {
    bool on_host = false, pageable = false;
    return walk(stream, stream->context, node, &on_host, &pageable);
}

/* As documented, a copy with pageable memory is over when the call returns, even an asynchronous one,
 * and a copy between devices is not, even a synchronous one. */
static CUresult submit_copy(CUstream stream, bool synchronous, CUDA_MEMCPY3D copy, int flags) {
    TRY(stream_use(&stream));
    CUgraphNodeParams node = {.type = CU_GRAPH_NODE_TYPE_MEMCPY,
                              .memcpy = {.flags = flags, .copyCtx = stream->context, .copyParams = copy}};
    bool on_host = false, pageable = false;
    if (stream->capture)
        return synchronous ? capture_spoil(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
                           : stream_submit(stream, &node);
    TRY(walk(NULL, stream->context, &node.memcpy, &on_host, &pageable));
    TRY(stream_submit(stream, &node));
    return pageable || (synchronous && on_host) ? stream_finish(stream) : CUDA_SUCCESS;
}

#define DEVICE CU_MEMORYTYPE_DEVICE
#define HOST_SIDE CU_MEMORYTYPE_HOST
#define EITHER CU_MEMORYTYPE_UNIFIED

static CUDA_MEMCPY3D linear(CUmemorytype to_type, CUdeviceptr to, CUmemorytype from_type, CUdeviceptr from,
                            size_t bytes) {
    return (CUDA_MEMCPY3D){.dstMemoryType = to_type,
                           .dstDevice = to,
                           .dstHost = (void *)to,
                           .srcMemoryType = from_type,
                           .srcDevice = from,
                           .srcHost = (void *)from,
                           .WidthInBytes = bytes,
                           .Height = 1,
                           .Depth = 1};
}

API(cuMemcpy)(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
    return submit_copy(NULL, true, linear(EITHER, to, EITHER, from, bytes), 0);
}

API(cuMemcpyAsync)(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return submit_copy(stream, false, linear(EITHER, to, EITHER, from, bytes), 0);
}

API(cuMemcpyHtoD_v2)(CUdeviceptr to, const void *from, size_t bytes) {
    return submit_copy(NULL, true, linear(DEVICE, to, HOST_SIDE, (CUdeviceptr)from, bytes), 0);
}

API(cuMemcpyHtoDAsync_v2)(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    return submit_copy(stream, false, linear(DEVICE, to, HOST_SIDE, (CUdeviceptr)from, bytes), 0);
}

API(cuMemcpyDtoH_v2)(void *to, CUdeviceptr from, size_t bytes) {
    return submit_copy(NULL, true, linear(HOST_SIDE, (CUdeviceptr)to, DEVICE, from, bytes), 0);
}

API(cuMemcpyDtoHAsync_v2)(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return submit_copy(stream, false, linear(HOST_SIDE, (CUdeviceptr)to, DEVICE, from, bytes), 0);
}

API(cuMemcpyDtoD_v2)(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
    return submit_copy(NULL, true, linear(DEVICE, to, DEVICE, from, bytes), 0);
}

API(cuMemcpyDtoDAsync_v2)(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return submit_copy(stream, false, linear(DEVICE, to, DEVICE, from, bytes), 0);
}

/* It is ordered after the earlier work of both contexts. */
API(cuMemcpyPeer)(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context,
                  size_t bytes) {
    TRY(context_named(&to_context) ?: context_named(&from_context));
    streams_finish(to_context);
    streams_finish(from_context);
    TRY(submit_copy(NULL, true, linear(DEVICE, to, DEVICE, from, bytes), COPY_BETWEEN_PEERS));
    streams_finish(thread.context);
    return thread.context->fault;
}

API(cuMemcpyPeerAsync)(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context,
                       size_t bytes, CUstream stream) {
    TRY(context_named(&to_context) ?: context_named(&from_context));
    return submit_copy(stream, false, linear(DEVICE, to, DEVICE, from, bytes), COPY_BETWEEN_PEERS);
}

static CUDA_MEMCPY3D one_layer(const CUDA_MEMCPY2D *flat) {
#define SAME(field) .field = flat->field
    return (CUDA_MEMCPY3D){SAME(srcXInBytes), SAME(srcY),          SAME(srcMemoryType), SAME(srcHost),
                           SAME(srcDevice),   SAME(srcArray),      SAME(srcPitch),      SAME(dstXInBytes),
                           SAME(dstY),        SAME(dstMemoryType), SAME(dstHost),       SAME(dstDevice),
                           SAME(dstArray),    SAME(dstPitch),      SAME(WidthInBytes),  SAME(Height),
                           .Depth = 1};
}

API_ALIAS(cuMemcpy2DUnaligned_v2, cuMemcpy2D_v2)
API(cuMemcpy2D_v2)(const CUDA_MEMCPY2D *copy) {
    return copy ? submit_copy(NULL, true, one_layer(copy), 0) : CUDA_ERROR_INVALID_VALUE;
}

API(cuMemcpy2DAsync_v2)(const CUDA_MEMCPY2D *copy, CUstream stream) {
    return copy ? submit_copy(stream, false, one_layer(copy), 0) : CUDA_ERROR_INVALID_VALUE;
}

API(cuMemcpy3D_v2)(const CUDA_MEMCPY3D *copy) {
    return copy ? submit_copy(NULL, true, *copy, 0) : CUDA_ERROR_INVALID_VALUE;
}

API(cuMemcpy3DAsync_v2)(const CUDA_MEMCPY3D *copy, CUstream stream) {
    return copy ? submit_copy(stream, false, *copy, 0) : CUDA_ERROR_INVALID_VALUE;
}

API(cuMemcpyHtoA_v2)(CUarray to, size_t offset, const void *from, size_t bytes) {
    CUDA_MEMCPY3D copy = linear(CU_MEMORYTYPE_ARRAY, 0, HOST_SIDE, (CUdeviceptr)from, bytes);
    copy.dstArray = to;
    copy.dstXInBytes = offset;
    return submit_copy(NULL, true, copy, 0);
}

API(cuMemcpyAtoH_v2)(void *to, CUarray from, size_t offset, size_t bytes) {
    CUDA_MEMCPY3D copy = linear(HOST_SIDE, (CUdeviceptr)to, CU_MEMORYTYPE_ARRAY, 0, bytes);
    copy.srcArray = from;
    copy.srcXInBytes = offset;
    return submit_copy(NULL, true, copy, 0);
}

static CUresult walk_fill(CUstream stream, CUcontext context, const CUDA_MEMSET_NODE_PARAMS_v2 *fill,
                          bool *on_host) {
    unsigned element = fill->elementSize;
    REQUIRE((element == 1 || element == 2 || element == 4) && fill->dst % element == 0);
    REQUIRE(fill->width <= MAX_BYTES && (fill->height <= 1 || fill->pitch >= fill->width * element));
    uint32_t pattern = element == 1   ? (fill->value & 0xff) * 0x01010101
                       : element == 2 ? (fill->value & 0xffff) * 0x00010001
                                      : fill->value;
    struct span to;
    for (size_t row = 0, width = fill->width * element; row < fill->height; row++)
        for (size_t at = 0; at < width; at += to.bytes) {
            TRY(find_span(&to, context, DEVICE, fill->dst + row * fill->pitch + at, width - at, FILL, false));
            *on_host |= to.on_host;
            if (stream)
                stream_queue(
                    stream,
                    (struct work){.run = run_fill, .to = to.place, .bytes = to.bytes, .pattern = pattern});
        }
    return CUDA_SUCCESS;
}

CUresult queue_fill(CUstream stream, const CUDA_MEMSET_NODE_PARAMS_v2 *fill) {
    bool on_host = false;
    return walk_fill(stream, stream->context, fill, &on_host);
}

/* A "synchronous" fill waits only if it is of host memory. */
static CUresult submit_fill(CUstream stream, bool synchronous, CUdeviceptr to, size_t pitch, unsigned value,
                            unsigned element, size_t width, size_t height) {
    TRY(stream_use(&stream));
    CUgraphNodeParams node = {.type = CU_GRAPH_NODE_TYPE_MEMSET,
                              .memset = {to, pitch, value, element, width, height, stream->context}};
    bool on_host = false;
    if (!stream->capture)
        TRY(walk_fill(NULL, stream->context, &node.memset, &on_host));
    TRY(stream_submit(stream, &node));
    return synchronous && on_host ? stream_finish(stream) : CUDA_SUCCESS;
}

API(cuMemsetD8_v2)(CUdeviceptr to, unsigned char value, size_t count) {
    return submit_fill(NULL, true, to, 0, value, 1, count, 1);
}

API(cuMemsetD8Async)(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
    return submit_fill(stream, false, to, 0, value, 1, count, 1);
}

API(cuMemsetD2D8_v2)(CUdeviceptr to, size_t pitch, unsigned char value, size_t width, size_t height) {
    return submit_fill(NULL, true, to, pitch, value, 1, width, height);
}

API(cuMemsetD2D8Async)(CUdeviceptr to, size_t pitch, unsigned char value, size_t width, size_t height,
                       CUstream stream) {
    return submit_fill(stream, false, to, pitch, value, 1, width, height);
}

API(cuMemsetD16_v2)(CUdeviceptr to, unsigned short value, size_t count) {
    return submit_fill(NULL, true, to, 0, value, 2, count, 1);
}

API(cuMemsetD16Async)(CUdeviceptr to, unsigned short value, size_t count, CUstream stream) {
    return submit_fill(stream, false, to, 0, value, 2, count, 1);
}

API(cuMemsetD2D16_v2)(CUdeviceptr to, size_t pitch, unsigned short value, size_t width, size_t height) {
    return submit_fill(NULL, true, to, pitch, value, 2, width, height);
}

API(cuMemsetD2D16Async)(CUdeviceptr to, size_t pitch, unsigned short value, size_t width, size_t height,
                        CUstream stream) {
    return submit_fill(stream, false, to, pitch, value, 2, width, height);
}

API(cuMemsetD32_v2)(CUdeviceptr to, unsigned value, size_t count) {
    return submit_fill(NULL, true, to, 0, value, 4, count, 1);
}

API(cuMemsetD32Async)(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
    return submit_fill(stream, false, to, 0, value, 4, count, 1);
}

API(cuMemsetD2D32_v2)(CUdeviceptr to, size_t pitch, unsigned value, size_t width, size_t height) {
    return submit_fill(NULL, true, to, pitch, value, 4, width, height);
}

API(cuMemsetD2D32Async)(CUdeviceptr to, size_t pitch, unsigned value, size_t width, size_t height,
                        CUstream stream) {
    return submit_fill(stream, false, to, pitch, value, 4, width, height);
}
