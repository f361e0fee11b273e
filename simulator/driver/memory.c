/* Memory: its charge on a card, and its bytes.
 *
 * The bytes are a sparse file in the folder of the process, or once shared, of the object. It is made
 * at the first write and opened for each copy, so it costs neither a descriptor nor address space.
 * Each byte is stored XOR `blank`, which lets holes read as garbage.
 */
#include "driver.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

enum { STEP_BYTES = 256 << 10 };
static uint8_t buffer[STEP_BYTES]; /* under the driver's lock */

struct memory *all_memory;

static void path_of(const struct memory *memory, char path[PATH_MAX]) {
    char name[24];
    snprintf(name, sizeof name, "%" PRIu64, memory->serial);
    if (memory->object)
        machine_path(driver.machine, path, memory->object, "bytes");
    else
        machine_path(driver.machine, path, driver.process, name);
}

CUresult memory_resize(struct memory *memory, size_t bytes) {
    int card = memory->card;
    if (bytes > MAX_BYTES)
        return CUDA_ERROR_OUT_OF_MEMORY;
    _Atomic int64_t *counter = memory->object
                                   ? &driver.machine->state->objects[index_of(memory->object)].bytes
                               : card != HOST ? &own_account(card)->held
                                              : NULL;
    int64_t growth = bytes - memory->charged;
    if (growth > 0 && card != HOST) {
        if (SWITCH(LOST_GPU) == card)
            return CUDA_ERROR_UNKNOWN;
        while (!ledger_charge(driver.machine, driver.process, card, counter, growth))
            if (!pools_yield(card))
                return CUDA_ERROR_OUT_OF_MEMORY;
    } else if (counter) {
        *counter += growth;
    }
    if (memory->is_managed && card != HOST)
        own_account(card)->managed += growth;
    memory->charged = bytes;
    return CUDA_SUCCESS;
}

static struct memory *memory_new(int card, uint8_t blank) {
    static uint64_t last_serial;
    struct memory *memory = zeroed(sizeof *memory);
    *memory = (struct memory){.card = card, .serial = ++last_serial, .blank = blank, .references = 1};
    memory->link = &all_memory;
    if ((memory->next = all_memory))
        memory->next->link = &memory->next;
    return all_memory = memory;
}

static void memory_delete(struct memory *memory) {
    if ((*memory->link = memory->next))
        memory->next->link = memory->link;
    free(memory);
}

CUresult memory_create(struct memory **created, int card, size_t bytes) {
    bool garbage = card != HOST && SWITCH(FRESH_MEMORY) == FRESH_MEMORY_GARBAGE;
    struct memory *memory = memory_new(card, garbage ? 0xA5 : 0);
    CUresult result = memory_resize(memory, bytes);
    if (result)
        memory_delete(memory);
    else
        *created = memory;
    return result;
}

CUresult memory_share(struct memory *memory, enum object_kind kind) {
    if (memory->object)
        return CUDA_SUCCESS;
    uint64_t object = object_create(driver.machine, driver.process, memory->card, kind);
    if (!object) {
        say("cannot share more memory: %d objects are shared, or the disk is full", MAX_OBJECTS);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    char private_path[PATH_MAX], shared_path[PATH_MAX];
    path_of(memory, private_path);
    memory->object = object;
    memory->holder = &driver.machine->state->objects[index_of(object)].holders[0];
    ledger_move(driver.machine, driver.process, object, memory->charged);
    path_of(memory, shared_path);
    return !memory->written || rename(private_path, shared_path) == 0 ? CUDA_SUCCESS
                                                                      : CUDA_ERROR_OPERATING_SYSTEM;
}

CUresult memory_import(struct memory **imported, uint64_t id, uint8_t blank) {
    processes_sweep(driver.machine);
    objects_sweep(driver.machine);
    struct object *object = object_find(driver.machine, id);
    REQUIRE(object);
    int card = object->card;
    if (card != HOST && device_of_card(card) < 0)
        return CUDA_ERROR_INVALID_DEVICE;
    struct holder *holder = object_hold(driver.machine, id, driver.process);
    if (!holder)
        return object_find(driver.machine, id) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_INVALID_VALUE;
    struct memory *memory = *imported = memory_new(card, blank);
    memory->object = id;
    memory->holder = holder;
    memory->is_import = true;
    memory->forks = __atomic_load_n(&driver.forks, __ATOMIC_RELAXED);
    return CUDA_SUCCESS;
}

void memory_count_import(struct memory *memory, size_t bytes) {
    if (object_find(driver.machine, memory->object))
        memory->holder->imported = bytes;
}

void memory_erase(struct memory *memory) {
    if (memory->written) {
        char path[PATH_MAX];
        path_of(memory, path);
        unlink(path);
    }
}

static void give_back(struct memory *memory) {
    memory->released = true;
    if (memory->object) {
        bool forked = memory->is_import && memory->forks != __atomic_load_n(&driver.forks, __ATOMIC_RELAXED);
        if (!forked || SWITCH(FREE_UNDER_FORK_RELEASES))
            object_let_go(driver.machine, memory->object, memory->holder);
        return;
    }
    memory_resize(memory, 0);
    memory_erase(memory);
}

void memory_unreference(struct memory *memory) {
    if (!memory || --memory->references)
        return;
    if (!memory->released)
        give_back(memory);
    memory_delete(memory);
}

void memory_release(struct memory *memory) {
    give_back(memory);
    memory_unreference(memory);
}

int memory_open(struct memory *memory, bool writing) {
    char path[PATH_MAX];
    path_of(memory, path);
    memory->written |= writing;
    return writing ? open_for_all(path) : open(path, O_RDONLY | O_CLOEXEC);
}

CUdeviceptr memory_map(struct memory *memory, size_t bytes) {
    int file = memory_open(memory, true);
    if (file < 0)
        return 0;
    void *start = ftruncate(file, bytes) == 0
                      ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0)
                      : MAP_FAILED;
    close(file);
    return start == MAP_FAILED ? 0 : (CUdeviceptr)start;
}

static bool punch(int file, size_t offset, size_t bytes) {
    return fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes) == 0;
}

void memory_discard(struct memory *memory, size_t offset, size_t bytes) {
    int file = memory->written && bytes ? memory_open(memory, true) : -1;
    if (file >= 0) {
        punch(file, offset, bytes);
        close(file);
    }
}

/* One side of a copy. Memory that was never written has no file to read. */
struct side {
    struct place place;
    int file;
};

static CUresult host_failure(void) {
    say("cannot keep a card's bytes in %s: %s", driver.machine->folder, strerror(errno));
    return CUDA_ERROR_OPERATING_SYSTEM;
}

static CUresult side_open(struct side *side, bool writing) {
    struct memory *memory = side->place.memory;
    if (!memory)
        return CUDA_SUCCESS;
    if (memory->is_import && !SWITCH(IMPORTER_SURVIVES_EXPORTER))
        ledger_census(driver.machine, MAX(memory->card, 0), NULL);
    if (memory->released || (memory->object && !object_find(driver.machine, memory->object))) {
        say("queued work touched memory that had gone back to the card");
        return CUDA_ERROR_ILLEGAL_ADDRESS;
    }
    side->file = memory_open(memory, writing);
    return side->file >= 0 || (!writing && errno == ENOENT) ? CUDA_SUCCESS : host_failure();
}

static void side_close(struct side *side) {
    if (side->file >= 0)
        close(side->file);
}

static void flip(uint8_t blank, size_t bytes) {
    for (size_t at = 0; blank && at < bytes; at++)
        buffer[at] ^= blank;
}

static CUresult load(struct side *side, size_t at, size_t bytes) {
    at += side->place.offset;
    if (!side->place.memory) {
        memcpy(buffer, (void *)at, bytes);
        return CUDA_SUCCESS;
    }
    ssize_t count = side->file < 0 ? 0 : pread(side->file, buffer, bytes, at);
    if (count < 0)
        return host_failure();
    memset(buffer + count, 0, bytes - count);
    flip(side->place.memory->blank, bytes);
    return CUDA_SUCCESS;
}

static CUresult store(struct side *side, size_t at, size_t bytes) {
    at += side->place.offset;
    if (!side->place.memory) {
        memcpy((void *)at, buffer, bytes);
        return CUDA_SUCCESS;
    }
    flip(side->place.memory->blank, bytes);
    if (bytes == STEP_BYTES && !buffer[0] && memcmp(buffer, buffer + 1, bytes - 1) == 0 &&
        punch(side->file, at, bytes))
        return CUDA_SUCCESS;
    errno = ENOSPC; /* what a short write means */
    return pwrite(side->file, buffer, bytes, at) == (ssize_t)bytes ? CUDA_SUCCESS : host_failure();
}

CUresult memory_copy(struct place to, struct place from, size_t bytes) {
    struct side target = {to, -1}, source = {from, -1};
    CUresult result = side_open(&source, false) ?: side_open(&target, true);
    for (size_t at = 0; !result && at < bytes; at += STEP_BYTES) {
        size_t step = MIN(bytes - at, STEP_BYTES);
        result = load(&source, at, step) ?: store(&target, at, step);
    }
    side_close(&source);
    side_close(&target);
    return result;
}

CUresult memory_fill(struct place to, size_t bytes, uint32_t pattern) {
    struct side target = {to, -1};
    CUresult result = side_open(&target, true);
    if (!result && to.memory && pattern == to.memory->blank * 0x01010101U &&
        punch(target.file, to.offset, bytes))
        bytes = 0;
    for (size_t at = 0; !result && at < bytes; at += STEP_BYTES) {
        size_t step = MIN(bytes - at, STEP_BYTES);
        for (size_t word = 0; word < step; word += sizeof pattern)
            memcpy(buffer + word, &pattern, sizeof pattern);
        result = store(&target, at, step);
    }
    side_close(&target);
    return result;
}
