/* Sharing pools between processes: the pool by a descriptor, and each pointer by 64 bytes.
 *
 * For each exported pointer the pool's folder has a file, which is empty until the allocation has
 * happened in the exporter's stream, and is removed when the exporter frees it.
 */
#include "pools.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_SAFE_CHUNKS = 128, MAX_SURVIVED_CHUNKS = 164 };

struct pool_note {
    size_t span_bytes, chunk_bytes;
    uint8_t blank;
};

struct pointer_note {
    uint64_t object, id;
    size_t offset, size;
};

/* A real driver has crashed when threads overlap in these calls. The lock would hide that, so each
 * call is counted before it takes the lock. */
static atomic_int callers;

static CUresult enter(void) {
    bool alone = callers++ == 0;
    if (!alone)
        say("two threads shared pools at once, which has crashed real drivers");
    driver_lock();
    return alone ? capture_check_unsafe() : CUDA_ERROR_ILLEGAL_STATE;
}

static CUresult leave(CUresult result) {
    driver_unlock();
    callers--;
    return result;
}

static void marker_path(char path[PATH_MAX], uint64_t object, uint64_t id) {
    char name[32];
    snprintf(name, sizeof name, "pointer%" PRIu64, id);
    machine_path(driver.machine, path, object, name);
}

void pool_withdraw(CUmemoryPool pool, const struct extent *extent) {
    char path[PATH_MAX];
    marker_path(path, pool->memory->object, extent->id);
    unlink(path);
}

CUresult pool_check_touch(const struct region *region) {
    CUmemoryPool pool = region->owner;
    if (!pool->is_imported)
        return CUDA_SUCCESS;
    char path[PATH_MAX];
    marker_path(path, pool->memory->object, pool_extent_at(pool, region->place.offset)->id);
    struct stat status;
    bool exists = stat(path, &status) == 0;
    if (exists && status.st_size)
        return CUDA_SUCCESS;
    say(exists ? "an importer touched pool memory before the exporter had waited for its allocation"
               : "an importer touched pool memory that the exporter had freed, or lost with its life");
    return CUDA_ERROR_ILLEGAL_ADDRESS;
}

static CUresult export_pool(int *descriptor, CUmemoryPool pool, CUmemAllocationHandleType type) {
    REQUIRE(descriptor && handle_is(pool, HANDLE_POOL) && !pool->is_imported);
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && pool->properties.handleTypes == type);
    TRY(memory_share(pool->memory, OBJECT_POOL));
    struct pool_note note = {pool->span_bytes, pool->chunk_bytes, pool->memory->blank};
    int exported = object_export(driver.machine, pool->memory->object, &note, sizeof note);
    if (exported < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    pool->handle_exported = true;
    return ANSWER(descriptor, exported);
}

static CUresult import_pool(CUmemoryPool *imported, int descriptor, CUmemAllocationHandleType type) {
    REQUIRE(imported && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    struct pool_note note;
    uint64_t object = object_of_descriptor(driver.machine, descriptor, OBJECT_POOL, &note, sizeof note);
    REQUIRE(object);
    for (CUmemoryPool pool = all_pools; pool; pool = pool->next)
        if (pool->is_imported && !pool->destroyed && pool->memory->object == object) {
            pool->imports++;
            return ANSWER(imported, pool);
        }
    struct CUmemPoolHandle_st pool = {
        .span_bytes = note.span_bytes, .chunk_bytes = note.chunk_bytes, .is_imported = true, .imports = 1};
    TRY(memory_import(&pool.memory, object, note.blank));
    int card = pool.memory->card;
    pool.properties =
        (CUmemPoolProps){CU_MEM_ALLOCATION_TYPE_PINNED, type, .location = location_of_card(card)};
    pool.window_bytes =
        SWITCH(IMPORT_WINDOW) == IMPORT_WINDOW_CARD ? pool_uncapped_window(card) : note.span_bytes;
    pool.descriptor = -1;
    if (SWITCH(IMPORT_KEEPS_DESCRIPTOR) && (pool.descriptor = dup(descriptor)) < 0) {
        memory_release(pool.memory);
        return CUDA_ERROR_OPERATING_SYSTEM;
    }
    CUresult result = pool_open(imported, pool);
    if (result != CUDA_SUCCESS && pool.descriptor >= 0)
        close(pool.descriptor);
    return result;
}

static CUresult destroy_shared(CUmemoryPool pool) {
    struct pool_note note;
    /* The program may have closed the duplicate, and used its number again. */
    if (handle_is(pool, HANDLE_POOL) && pool->is_imported && pool->imports == 1 &&
        object_of_descriptor(driver.machine, pool->descriptor, OBJECT_POOL, &note, sizeof note) ==
            pool->memory->object)
        close(pool->descriptor);
    return pool_destroy(pool);
}

static CUresult mark_ready(struct work *work) {
    int ignored UNUSED = truncate(work->owned, 1); /* it may have been freed since */
    return CUDA_SUCCESS;
}

/* Puts `mark_ready` in the place of the allocation's own, empty, work. */
static void when_allocated(struct mark mark, char *path) {
    struct work *work = mark.stream->first;
    while (work->serial != mark.serial)
        work = work->next;
    work->run = mark_ready;
    work->owned = strcpy(zeroed(strlen(path) + 1), path);
}

static CUresult export_pointer(CUmemPoolPtrExportData *data, CUdeviceptr address) {
    struct region *region = region_at(address);
    REQUIRE(data && region && region->kind == REGION_POOLED && region->start == address);
    CUmemoryPool pool = region->owner;
    REQUIRE(pool->handle_exported);
    struct extent *extent = pool_extent_at(pool, region->place.offset);
    if (!extent->exported) {
        char path[PATH_MAX];
        marker_path(path, pool->memory->object, region->id);
        int marker = open_for_all(path);
        if (marker < 0)
            return CUDA_ERROR_OPERATING_SYSTEM;
        close(marker);
        if (mark_passed(extent->mark))
            mark_ready(&(struct work){.owned = path});
        else
            when_allocated(extent->mark, path);
        extent->exported = true;
        extent->id = region->id;
    }
    memset(data, 0, sizeof *data);
    memcpy(data, &(struct pointer_note){pool->memory->object, region->id, extent->offset, extent->size},
           sizeof(struct pointer_note));
    return CUDA_SUCCESS;
}

/* A real driver overruns a buffer on its stack here, and past a point the process dies of it. */
static CUresult check_chunk_count(CUmemoryPool pool, struct pointer_note note) {
    size_t chunks = (note.offset + note.size - 1) / pool->chunk_bytes - note.offset / pool->chunk_bytes + 1;
    if (chunks <= MAX_SAFE_CHUNKS || SWITCH(LARGE_IMPORT) == LARGE_IMPORT_WORKS)
        return CUDA_SUCCESS;
    say("importing a pointer that spans %zu chunks corrupts a real driver's stack: the limit is %d", chunks,
        MAX_SAFE_CHUNKS);
    if (chunks > MAX_SURVIVED_CHUNKS)
        raise(SIGSEGV);
    return CUDA_ERROR_UNKNOWN;
}

static CUresult import_pointer(CUdeviceptr *address, CUmemoryPool pool, const CUmemPoolPtrExportData *data) {
    REQUIRE(address && data && handle_is(pool, HANDLE_POOL) && pool->is_imported);
    struct pointer_note note;
    memcpy(&note, data, sizeof note);
    REQUIRE(note.object == pool->memory->object && note.size && note.size <= pool->span_bytes &&
            note.offset <= pool->span_bytes - note.size);
    char path[PATH_MAX];
    marker_path(path, note.object, note.id);
    REQUIRE(access(path, F_OK) == 0);
    TRY(check_chunk_count(pool, note));
    if (region_overlapping(pool->start + note.offset, note.size)) { /* not counted: one free undoes both */
        struct extent *known = pool_extent_at(pool, note.offset);
        if (!known || known->id != note.id || pool->memory->card == HOST)
            return CUDA_ERROR_ALREADY_MAPPED;
        return ANSWER(address, pool->start + note.offset);
    }
    *address = pool_place(pool, (struct extent){note.offset, note.size, .id = note.id})->start;
    pool->reserved_high = pool->reserved = MAX(pool->reserved, pool_chunks_touched(pool) * pool->chunk_bytes);
    memory_count_import(pool->memory, pool->reserved);
    return CUDA_SUCCESS;
}

API_UNLOCKED(cuMemPoolExportToShareableHandle)(void *descriptor, CUmemoryPool pool,
                                               CUmemAllocationHandleType type, unsigned long long flags) {
    REQUIRE(!flags);
    return leave(enter() ?: export_pool(descriptor, pool, type));
}

API_UNLOCKED(cuMemPoolImportFromShareableHandle)(CUmemoryPool *pool, void *descriptor,
                                                 CUmemAllocationHandleType type, unsigned long long flags) {
    REQUIRE(!flags);
    return leave(enter() ?: import_pool(pool, (intptr_t)descriptor, type));
}

API_UNLOCKED(cuMemPoolExportPointer)(CUmemPoolPtrExportData *data, CUdeviceptr address) {
    return leave(enter() ?: export_pointer(data, address));
}

API_UNLOCKED(cuMemPoolImportPointer)(CUdeviceptr *address, CUmemoryPool pool, CUmemPoolPtrExportData *data) {
    return leave(enter() ?: import_pointer(address, pool, data));
}

API_UNLOCKED(cuMemPoolDestroy)(CUmemoryPool pool) {
    driver_lock();
    bool shared = handle_is(pool, HANDLE_POOL) && pool->memory->object;
    CUresult result = shared ? CUDA_SUCCESS : pool_destroy(pool);
    driver_unlock();
    return shared ? leave(enter() ?: destroy_shared(pool)) : result;
}
