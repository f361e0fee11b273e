#include "nvml/share.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "link/log.h"
#include "link/observer.h"
#include "link/standing.h"
#include "nvml/audience.h"

#define UUID_PREFIX "GPU-"
#define UUID_DIGITS 32

DRIVER_FUNCTION(nvmlDeviceGetUUID);

static bool read_uuid(nvmlDevice_t device, uint8_t uuid[16]) {
    char text[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
    if (REAL(nvmlDeviceGetUUID)(device, text, sizeof text) != NVML_SUCCESS ||
        strncmp(text, UUID_PREFIX, strlen(UUID_PREFIX)) != 0)
        return false;
    size_t count = 0;
    for (const char *at = text + strlen(UUID_PREFIX); *at; at++) {
        if (*at == '-')
            continue;
        if (count == UUID_DIGITS || !isxdigit((unsigned char)*at))
            return false;
        int digit = *at <= '9' ? *at - '0' : (*at | 0x20) - 'a' + 10;
        uuid[count / 2] = (uint8_t)(count % 2 ? uuid[count / 2] | digit : digit << 4);
        count++;
    }
    return count == UUID_DIGITS;
}

/* 0 for a row that is not listed. */
static uint64_t held_bytes(const struct share *share, uint64_t index) {
    struct wire_row *row = &share->page->rows[index];
    return row->share == share->number && row->pid ? standing_held_bytes(row) : 0;
}

static uint64_t row_count(const struct share *share) {
    uint64_t count = share->page->row_count;
    return count < WIRE_MAX_ROWS ? count : WIRE_MAX_ROWS;
}

/* Where the broker cannot say, the card's own figures stand: a monitor such as nvidia-smi must keep
 * working, and no memory can be had without the broker anyway. */
bool share_of(nvmlDevice_t device, struct share *share) {
    uint8_t uuid[16];
    struct wire_page *page;
    struct wire_row *row;
    if (!audience_sees_a_share() || !read_uuid(device, uuid) || !observer_find(uuid, &page, &row))
        return false;
    struct standing standing = standing_of(page, row);
    *share = (struct share){.total_bytes = standing.limit_bytes,
                            .free_bytes = standing.free_bytes,
                            .used_bytes = standing.limit_bytes - standing.free_bytes,
                            .page = page,
                            .number = row->share,
                            .has_pids = row->pid != 0};
    uint64_t listed_bytes = 0;
    for (uint64_t index = 0, count = row_count(share); index < count; index++)
        listed_bytes += held_bytes(share, index);
    /* The processes take what the rounding of the free size leaves over. */
    if (share->has_pids && (!listed_bytes || listed_bytes + BLOCK_UNIT_BYTES <= share->used_bytes))
        share->used_bytes = listed_bytes;
    return true;
}

bool share_with_pids(nvmlDevice_t device, struct share *share) {
    if (!share_of(device, share))
        return false;
    if (!share->has_pids)
        log_once("NVML lists all the card's processes, since the broker is too old to name this job's. "
                 "Upgrade the broker, and restart it.");
    return share->has_pids;
}

bool share_has_process(const struct share *share, unsigned pid) {
    for (uint64_t index = 0, count = row_count(share); index < count; index++)
        if (share->page->rows[index].pid == pid && held_bytes(share, index))
            return true;
    return false;
}

/* They differ by rounding, while blocks come and go, and when the job is over its limit. */
static void scale(struct process *processes, unsigned count, uint64_t sum_bytes, uint64_t wanted_bytes) {
    uint64_t left_bytes = wanted_bytes;
    for (unsigned index = 0; index < count; index++) {
        struct process *process = &processes[index];
        if (sum_bytes > wanted_bytes)
            process->used_bytes = (uint64_t)((unsigned __int128)process->used_bytes * wanted_bytes / sum_bytes);
        left_bytes -= process->used_bytes;
    }
    if (count)
        processes[0].used_bytes += left_bytes;
}

struct process *share_processes(const struct share *share, unsigned *count) {
    uint64_t rows = row_count(share), sum_bytes = 0;
    struct process *processes = calloc(rows + 1, sizeof *processes);
    *count = 0;
    for (uint64_t index = 0; processes && index < rows; index++) {
        unsigned pid = (unsigned)share->page->rows[index].pid, at = 0;
        uint64_t bytes = held_bytes(share, index);
        if (!pid || !bytes)
            continue;
        while (at < *count && processes[at].pid != pid) /* its buffers have a row of their own */
            at++;
        *count += at == *count;
        processes[at] = (struct process){pid, processes[at].used_bytes + bytes};
        sum_bytes += bytes;
    }
    scale(processes, *count, sum_bytes, share->used_bytes);
    return processes;
}
