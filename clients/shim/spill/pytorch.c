#include "spill/pytorch.h"

#include <execinfo.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "core/capture.h"
#include "link/log.h"

enum { MAX_FRAMES = 24 }; /* the shim's and the CUDA runtime's come first */

static _Thread_local struct {
    bool refused;
    uint64_t page_bytes;
} attempt;

struct code {
    uintptr_t start, bytes;
};

static int find_allocator(struct dl_phdr_info *library, size_t size, void *found) {
    (void)size;
    const char *name = strrchr(library->dlpi_name, '/');
    if (!name || strncmp(name, "/libc10_cuda", strlen("/libc10_cuda")) != 0)
        return 0;
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++)
        if (part->p_type == PT_LOAD && part->p_flags & PF_X)
            *(struct code *)found = (struct code){library->dlpi_addr + part->p_vaddr, part->p_memsz};
    return 1;
}

static bool is_the_caller(void) {
    struct code code = {0};
    if (!dl_iterate_phdr(find_allocator, &code))
        return false;
    void *frames[MAX_FRAMES];
    for (int index = 0, count = backtrace(frames, MAX_FRAMES); index < count; index++)
        if ((uintptr_t)frames[index] - code.start < code.bytes)
            return true;
    return false;
}

static bool has_a_cache(void) {
    const char *disabled = getenv("PYTORCH_NO_CUDA_MEMORY_CACHING");
    return !disabled || strcmp(disabled, "0") == 0;
}

bool pytorch_will_retry(void) {
    /* During a capture it keeps its cache, and takes the first refusal as final. */
    if (attempt.refused || capture_underway() || !has_a_cache() || !is_the_caller())
        return false;
    attempt.refused = true;
    attempt.page_bytes = 0; /* it releases those that it had */
    return true;
}

void pytorch_has_page(uint64_t bytes) {
    attempt.page_bytes += bytes;
}

/* A segment has addresses for 9/8 of what PyTorch is told that the card has. It counts on running out of
 * memory before it has filled them. */
bool pytorch_has_addresses(struct gpu *gpu, uint64_t bytes) {
    uint64_t total_bytes, free_bytes;
    gpu_standing(gpu, &total_bytes, &free_bytes);
    if (attempt.page_bytes + bytes < total_bytes + total_bytes / 8 || !is_the_caller())
        return true;
    log_once("with expandable_segments, a tensor larger than the job's limit and an eighth cannot spill.\n"
             "          PyTorch's default allocator has no such bound.");
    return false;
}

void pytorch_is_done(void) {
    attempt.refused = false;
    attempt.page_bytes = 0;
}
