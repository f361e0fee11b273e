/* What is charged is the pages that the driver takes, so the record is kept by page and not by block: how
 * many blocks start there, and how many pages they cover. The driver itself judges each free. */
#include "memory/direct.h"

#include "core/charge.h"
#include "core/keeper.h"
#include "core/room.h"
#include "memory/table.h"
#include "spill/pytorch.h"

/* One word, changed by compare-and-swap. All zero where no block starts. */
union tally {
    uint64_t word;
    struct {
        uint64_t pages : 32, blocks : 21, context : 10, unseen : 1;
    };
};
_Static_assert(MAX_CONTEXTS <= 1 << 10, "a tally names its context");

typedef _Atomic uint64_t record;

static struct table tallies;

static struct gpu *gpu_of(union tally tally) {
    struct context *context = context_at(tally.context);
    return context ? context->gpu : NULL;
}

static inline void refund(struct gpu *gpu, uint64_t pages, bool unseen) {
    if (!pages || !gpu)
        return;
    if (unseen)
        account_note(gpu, unseen, -(pages * PAGE_BYTES));
    account_refund(gpu, pages * PAGE_BYTES);
}

/* Counts a block in, and returns the pages that it adds. `alone`: no other block can start in its page. */
static inline uint64_t count_in(record *place, union tally block, bool alone) {
    union tally before = {.word = atomic_load_explicit(place, memory_order_relaxed)}, after;
    if (alone && !before.word) {
        atomic_store_explicit(place, block.word, memory_order_release);
        return block.pages;
    }
    bool shares;
    do {
        shares = before.blocks && before.context == block.context && before.unseen == block.unseen;
        after = block;
        if (shares) {
            after.blocks = before.blocks + 1;
            after.pages = before.pages > block.pages ? before.pages : block.pages;
        }
    } while (!atomic_compare_exchange_weak(place, &before.word, after.word));
    if (shares)
        return (uint64_t)after.pages - before.pages;
    /* Any other tally is of a context that has just ended, or the driver would not use the address. */
    refund(gpu_of(before), before.pages, before.unseen);
    return block.pages;
}

/* Counts a block out, and returns the tally as it was. */
static inline union tally count_out(record *place) {
    union tally before = {.word = atomic_load_explicit(place, memory_order_relaxed)}, after;
    do {
        after = before;
        if (before.blocks > 1)
            after.blocks--;
        else
            after.word = 0;
    } while (before.word && !atomic_compare_exchange_weak(place, &before.word, after.word));
    return before;
}

bool direct_owns(CUdeviceptr address) {
    record *place = table_find(&tallies, address, sizeof *place);
    return place && *place;
}

bool direct_free(CUdeviceptr address, CUresult (*release)(CUdeviceptr), CUresult *result) {
    /* Counted out first: once it is freed, another thread may be given the address. */
    record *place = table_find(&tallies, address, sizeof *place);
    union tally block = place ? count_out(place) : (union tally){0};
    if (!block.word)
        return false;
    struct gpu *gpu = gpu_of(block);
    uint64_t freed_pages = block.blocks == 1 ? block.pages : 0, regained_pages = 0;
    if ((*result = release(address)) != CUDA_SUCCESS) {
        block.blocks = 1;
        regained_pages = count_in(place, block, false);
    }
    if (freed_pages >= regained_pages) {
        refund(gpu, freed_pages - regained_pages, block.unseen);
    } else if (gpu) { /* a wild free, which met the free of the page's last block */
        account_force(gpu, (regained_pages - freed_pages) * PAGE_BYTES);
        account_note(gpu, unseen, block.unseen * (regained_pages - freed_pages) * PAGE_BYTES);
    }
    return true;
}

static uint64_t pages_for(uint64_t bytes) {
    return round_up(bytes, PAGE_BYTES) / PAGE_BYTES;
}

/* Nobody can tell beforehand whether a small block will need a new page. It is charged afterwards if
 * there is credit for one, and also if the job is full, where it may still fit in a page it has. */
static bool charge_ahead(struct gpu *gpu, uint64_t bytes, uint64_t *pages) {
    *pages = pages_for(bytes);
    if (bytes > SMALL_BYTES)
        return account_charge(gpu, *pages * PAGE_BYTES);
    if (account_has_credit(gpu, PAGE_BYTES) || !account_try_charge(gpu, PAGE_BYTES))
        *pages = 0;
    return true;
}

static inline CUresult make_and_charge(struct context *context, uint64_t bytes, bool unseen,
                                       block_maker *make, void *argument, CUdeviceptr *address) {
    struct gpu *gpu = context->gpu;
    uint64_t charged_pages;
    if (!charge_ahead(gpu, bytes, &charged_pages))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = WITH_ROOM(gpu, make(argument, address, &bytes));
    if (result == CUDA_ERROR_OUT_OF_MEMORY && gpu->own.idle) { /* the card is full, in part of empty slabs */
        keepers_trim(gpu);
        result = make(argument, address, &bytes);
    }
    if (result != CUDA_SUCCESS) {
        refund(gpu, charged_pages, false);
        return result;
    }

    record *place = table_make(&tallies, *address, sizeof *place);
    union tally block = {.pages = pages_for(bytes), .blocks = 1, .context = context->index, .unseen = unseen};
    uint64_t pages = place ? count_in(place, block, bytes >= PAGE_BYTES && *address % PAGE_BYTES == 0) : 0;
    bool paid =
        place && (pages <= charged_pages || account_charge(gpu, (pages - charged_pages) * PAGE_BYTES));
    if (!paid) {
        account_await_also(charged_pages * PAGE_BYTES);
        /* Another thread's block may have joined the page meanwhile, and then the page stays. */
        if (place && count_out(place).blocks > 1) {
            account_force(gpu, (pages - charged_pages) * PAGE_BYTES);
            charged_pages = 0;
        } else {
            pages = 0;
        }
        block_release(*address);
        *address = 0;
    }
    if (charged_pages > pages)
        refund(gpu, charged_pages - pages, false);
    if (unseen && pages)
        account_note(gpu, unseen, pages * PAGE_BYTES);
    return paid ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult direct_make(struct context *context, uint64_t bytes, bool unseen, block_maker *make, void *argument,
                     CUdeviceptr *address) {
    CUresult result;
    do {
        result = make_and_charge(context, bytes, unseen, make, argument, address);
        room_end();
    } while (result == CUDA_ERROR_OUT_OF_MEMORY && pytorch_await(context->gpu));
    return result;
}

static void refund_context(struct context *context) {
    for (struct leaf *leaf = tallies.leaves; leaf; leaf = leaf->next)
        for (record *place = (record *)leaf->records, *end = place + LEAF_RECORDS; place < end; place++) {
            union tally tally = {.word = atomic_load_explicit(place, memory_order_relaxed)};
            if (tally.word && tally.context == context->index &&
                atomic_compare_exchange_strong(place, &tally.word, 0))
                refund(context->gpu, tally.pages, tally.unseen);
        }
}

static void forget_tallies(void) {
    table_forget(&tallies, sizeof(record));
}

KEEPER(.context_ended = refund_context, .forked = forget_tallies)
