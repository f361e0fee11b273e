/* The memory of graphs' allocation nodes. A card keeps it, outside any pool, until it is trimmed. */
#include "graphs.h"

static struct allocation *allocations;

/* What a stream's unfinished launches have freed. Only a later launch in that stream can have it. */
struct claim {
    struct mark until;
    int64_t bytes;
};

static struct reserve {
    struct memory *memory;
    uint64_t allocated, used_high, reserved_high;
    struct claim *claims; /* one for each stream */
    size_t claim_count;
} reserves[MAX_GPUS];

static uint64_t reserved(const struct reserve *reserve) {
    return reserve->memory ? reserve->memory->charged : 0;
}

CUresult allocation_create(struct allocation **created, CUDA_MEM_ALLOC_NODE_PARAMS_v2 *parameters) {
    struct allocation wanted = {.size = parameters->bytesize, .references = 1, .next = allocations};
    REQUIRE(wanted.size && parameters->poolProps.allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
    TRY(card_of_location(&parameters->poolProps.location, &wanted.card));
    if (wanted.card == HOST || parameters->poolProps.handleTypes)
        return CUDA_ERROR_NOT_SUPPORTED;
    wanted.access.read = wanted.access.write = access_bit(wanted.card);
    TRY(access_apply(&wanted.access, wanted.card, parameters->accessDescs, parameters->accessDescCount));
    TRY(pools_take_graph_window(wanted.card));
    if (!(wanted.start = range_take(wanted.size, PAGE_BYTES, 0)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    parameters->dptr = wanted.start;
    *created = allocations = memcpy(zeroed(sizeof wanted), &wanted, sizeof wanted);
    return CUDA_SUCCESS;
}

struct allocation *allocation_at(CUdeviceptr start) {
    struct allocation *allocation = allocations;
    while (allocation && allocation->start != start)
        allocation = allocation->next;
    if (allocation)
        allocation->references++;
    return allocation;
}

void allocation_unreference(struct allocation *allocation) {
    if (!allocation || --allocation->references)
        return;
    struct allocation **link = &allocations;
    while (*link != allocation)
        link = &(*link)->next;
    *link = allocation->next;
    range_return(allocation->start);
    free(allocation);
}

void allocation_begin(struct allocation *allocation) {
    struct reserve *reserve = &reserves[allocation->card];
    struct memory *bytes;
    memory_create(&bytes, allocation->card, 0); /* the reserve is what is charged */
    allocation->region =
        region_add((struct region){allocation->start, allocation->size, REGION_GRAPH, allocation->card,
                                   .place = {bytes, 0}, .access = allocation->access, .owner = allocation});
    allocation->references++;
    reserve->allocated += allocation_cost(allocation);
}

/* Work that is already queued keeps the bytes. */
void graph_region_free(struct region *region) {
    struct allocation *allocation = region->owner;
    reserves[allocation->card].allocated -= allocation_cost(allocation);
    memory_unreference(region->place.memory);
    region_remove(region);
    allocation->region = NULL;
    allocation_unreference(allocation);
}

static void retire_claims(struct reserve *reserve) {
    size_t kept = 0;
    for (size_t at = 0; at < reserve->claim_count; at++)
        if (!mark_passed(reserve->claims[at].until))
            reserve->claims[kept++] = reserve->claims[at];
    reserve->claim_count = kept;
}

static struct claim *claim_of(struct reserve *reserve, CUstream stream) {
    for (size_t at = 0; at < reserve->claim_count; at++)
        if (reserve->claims[at].until.stream == stream)
            return &reserve->claims[at];
    return NULL;
}

CUresult graph_memory_reserve(int card, CUstream stream, struct growth growth) {
    struct reserve *reserve = &reserves[card];
    if (!reserve->memory)
        TRY(memory_create(&reserve->memory, card, 0));
    reserve->memory->is_pooled = true;
    retire_claims(reserve);
    uint64_t needed = reserve->allocated + growth.peak_bytes;
    for (size_t at = 0; at < reserve->claim_count; at++)
        needed += reserve->claims[at].until.stream == stream ? 0 : reserve->claims[at].bytes;
    TRY(memory_resize(reserve->memory, MAX(reserved(reserve), needed)));
    reserve->reserved_high = MAX(reserve->reserved_high, reserved(reserve));
    reserve->used_high = MAX(reserve->used_high, reserved(reserve));
    return CUDA_SUCCESS;
}

void graph_memory_claim(int card, struct mark until, struct growth growth) {
    struct reserve *reserve = &reserves[card];
    retire_claims(reserve);
    if (!claim_of(reserve, until.stream))
        APPEND(reserve->claims, reserve->claim_count, ((struct claim){until, 0}));
    struct claim *claim = claim_of(reserve, until.stream);
    *claim = (struct claim){until, MAX(claim->bytes, growth.peak_bytes) - growth.final_bytes};
}

API(cuDeviceGraphMemTrim)(CUdevice device) {
    TRY(device_check(device));
    struct reserve *reserve = &reserves[driver.cards[device]];
    retire_claims(reserve);
    return reserve->memory && !reserve->claim_count ? memory_resize(reserve->memory, reserve->allocated)
                                                    : CUDA_SUCCESS;
}

/* Freed memory stays with its graph, and so counts as used, until a trim. */
API(cuDeviceGetGraphMemAttribute)(CUdevice device, CUgraphMem_attribute attribute, void *value) {
    TRY(device_check(device));
    struct reserve *reserve = &reserves[driver.cards[device]];
    const uint64_t figures[] = {
        [CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT] = reserved(reserve),
        [CU_GRAPH_MEM_ATTR_USED_MEM_HIGH] = reserve->used_high,
        [CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT] = reserved(reserve),
        [CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH] = reserve->reserved_high,
    };
    REQUIRE((size_t)attribute < sizeof figures / sizeof *figures);
    return ANSWER((uint64_t *)value, figures[attribute]);
}

API(cuDeviceSetGraphMemAttribute)(CUdevice device, CUgraphMem_attribute attribute, void *value) {
    TRY(device_check(device));
    struct reserve *reserve = &reserves[driver.cards[device]];
    REQUIRE(value && *(uint64_t *)value == 0);
    if (attribute == CU_GRAPH_MEM_ATTR_USED_MEM_HIGH)
        reserve->used_high = reserved(reserve);
    else if (attribute == CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH)
        reserve->reserved_high = reserved(reserve);
    else
        return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}
