/* The bytes of a checkpointed process. They leave the cards' files for one anonymous mapping, without
 * the holes, so that a large job that wrote little costs the host little. */
#include "driver.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

static struct piece {
    struct memory *memory;
    size_t offset, bytes;
} *pieces;
static size_t piece_count, size;
static char *image;

static bool is_saved(const struct memory *memory) {
    return memory->written && memory->card != HOST && !memory->object && !memory->released;
}

static bool list_pieces(struct memory *memory) {
    int file = memory_open(memory, false);
    if (file < 0)
        return errno == ENOENT;
    off_t end = lseek(file, 0, SEEK_END);
    for (off_t at = 0; at < end;) {
        off_t data = lseek(file, at, SEEK_DATA);
        if (data < 0 && errno == ENXIO)
            break;
        off_t hole = data < 0 ? -1 : lseek(file, data, SEEK_HOLE);
        data = MAX(data, at); /* a file system that cannot tell has no holes */
        at = hole > data ? hole : end;
        APPEND(pieces, piece_count, ((struct piece){memory, data, at - data}));
        size += at - data;
    }
    close(file);
    return end >= 0;
}

static bool move_piece(const struct piece *piece, char *bytes, bool to_card) {
    int file = memory_open(piece->memory, to_card);
    size_t done = 0;
    for (ssize_t step = 1; file >= 0 && done < piece->bytes && step > 0; done += MAX(step, 0))
        step = to_card ? pwrite(file, bytes + done, piece->bytes - done, piece->offset + done)
                       : pread(file, bytes + done, piece->bytes - done, piece->offset + done);
    if (file >= 0)
        close(file);
    return done == piece->bytes;
}

static bool move_pieces(bool to_card) {
    char *bytes = image;
    for (size_t at = 0; at < piece_count; bytes += pieces[at++].bytes)
        if (!move_piece(&pieces[at], bytes, to_card))
            return false;
    return true;
}

static CUresult drop_image(CUresult result) {
    if (result)
        say("cannot move a checkpoint's bytes: %s", strerror(errno));
    if (image)
        munmap(image, size);
    image = NULL;
    piece_count = size = 0;
    return result;
}

CUresult image_save(size_t min_bytes) {
    for (struct memory *memory = all_memory; memory; memory = memory->next)
        if (is_saved(memory) && !list_pieces(memory))
            return drop_image(CUDA_ERROR_OPERATING_SYSTEM);
    if (!(size = MAX(size, min_bytes)))
        return CUDA_SUCCESS;
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (start == MAP_FAILED)
        return drop_image(CUDA_ERROR_OUT_OF_MEMORY);
    image = start;
    if (!move_pieces(false))
        return drop_image(CUDA_ERROR_OPERATING_SYSTEM);
    for (struct memory *memory = all_memory; memory; memory = memory->next)
        if (is_saved(memory))
            memory_erase(memory);
    return CUDA_SUCCESS;
}

CUresult image_restore(void) {
    return drop_image(move_pieces(true) ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM);
}

size_t image_bytes(void) {
    return size;
}
