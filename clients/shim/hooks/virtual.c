/* Virtual memory management. Addresses are free of charge. cuMemCreate memory is charged for as long as
 * this process has a handle to it, a mapping of it, or a descriptor that it exported.
 *
 * What keeps it on the card after that is an importer or a binding (to a multicast object, an endpoint or a
 * sparse array). NVML sees those, so a measurement takes over the charge. */
#include "hooks/virtual.h"

#include <stdlib.h>

#include "core/charge.h"
#include "core/keeper.h"
#include "core/process.h"
#include "core/room.h"
#include "hooks/common.h"
#include "hooks/descriptors.h"
#include "hooks/ranges.h"
#include "loader/driver.h"
#include "park/obstacles.h"
#include "spill/pieces.h"
#include "spill/pytorch.h"

DRIVER_FUNCTION(cuMemGetAllocationPropertiesFromHandle);

struct memory {
    struct range handle;
    struct gpu *gpu;
    struct place *spilled_to;
    uint64_t bytes;   /* of an import: the most that has been mapped, as the driver does not tell its size */
    unsigned handles; /* releases that the program still owes */
    unsigned holds;   /* those, releases under way, and mappings */
    bool imported, exported;
    struct descriptor *descriptors;
    struct memory *next; /* in `lingering` */
};

struct mapping {
    struct range addresses;
    struct memory *memory;
};

/* Never held across a driver call, as an unmap may wait for the GPU. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ranges memories, mappings;
static struct memory *lingering; /* kept by descriptors alone */
static _Atomic bool any_bound, any_spilled;

static void count_obstacles(const struct memory *memory, int delta) {
    if (memory->imported)
        obstacle_count(OBSTACLE_IMPORTED, delta);
    if (memory->exported)
        obstacle_count(OBSTACLE_EXPORTED, delta);
}

static void retire(struct memory *memory) {
    count_obstacles(memory, -1);
    if (memory->imported)
        account_note(memory->gpu, imported, -memory->bytes);
    else if (memory->spilled_to)
        place_refund(memory->spilled_to, memory->bytes);
    else
        refund_contextless(memory->gpu, memory->bytes);
    if (memory->imported || memory->exported || any_bound)
        gpu_measure_soon(memory->gpu);
    free(memory);
}

static void let_go(struct memory *memory) {
    if (--memory->holds)
        return;
    ranges_remove(&memories, &memory->handle);
    if (descriptors_open(&memory->descriptors)) {
        memory->next = lingering;
        lingering = memory;
        gpus_poll();
    } else {
        retire(memory);
    }
}

/* Notes that the program has been given this handle to the memory. */
static bool hand_out(struct memory *memory, CUmemGenericAllocationHandle handle) {
    /* Another thread may not have noted yet that the value's earlier memory is gone. */
    struct memory *earlier = ranges_at(&memories, handle);
    if (earlier != memory) {
        if (earlier)
            ranges_remove(&memories, &earlier->handle);
        ranges_remove(&memories, &memory->handle);
        memory->handle = (struct range){handle, 1};
        if (!ranges_add(&memories, &memory->handle))
            return false;
    }
    memory->handles++;
    memory->holds++;
    return true;
}

static bool record(CUmemGenericAllocationHandle handle, struct memory details) {
    struct memory *memory = malloc(sizeof *memory);
    if (!memory)
        return false;
    *memory = details;
    pthread_mutex_lock(&lock);
    bool recorded = hand_out(memory, handle);
    count_obstacles(memory, 1);
    pthread_mutex_unlock(&lock);
    if (!recorded)
        free(memory);
    return recorded;
}

/* Handles */

HOOK(cuMemRelease, CUmemGenericAllocationHandle handle) {
    pthread_mutex_lock(&lock);
    struct memory *memory = ranges_at(&memories, handle);
    if (memory && memory->handles)
        memory->handles--;
    else
        memory = NULL;
    pthread_mutex_unlock(&lock);

    CUresult result = REAL(cuMemRelease)(handle);
    if (memory) {
        pthread_mutex_lock(&lock);
        if (result == CUDA_SUCCESS)
            let_go(memory);
        else
            memory->handles++;
        pthread_mutex_unlock(&lock);
    }
    return result;
}

static CUresult create(struct gpu *gpu, CUmemGenericAllocationHandle *handle, size_t bytes,
                       const CUmemAllocationProp *props, unsigned long long flags);
static CUresult create_or_spill(struct gpu *gpu, CUmemGenericAllocationHandle *handle, size_t bytes,
                                const CUmemAllocationProp *props);

HOOK(cuMemCreate, CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *props,
     unsigned long long flags) {
    CUdevice device = props ? device_of_location(&props->location) : NO_DEVICE;
    struct gpu *gpu;
    CUresult result;
    if (device == NO_DEVICE || !handle || bytes == 0) {
        result = REAL(cuMemCreate)(handle, bytes, props, flags);
        obstacle_count(OBSTACLE_HOST_MAPPING, result == CUDA_SUCCESS);
        return result;
    }
    if ((result = gpu_of_device(device, &gpu)) != CUDA_SUCCESS)
        return result;
    /* Memory for a sparse array or for decompression works only on its own GPU. */
    if (gpu->spills && !flags && !props->allocFlags.usage)
        return create_or_spill(gpu, handle, bytes, props);
    return create(gpu, handle, bytes, props, flags);
}

static CUresult create(struct gpu *gpu, CUmemGenericAllocationHandle *handle, size_t bytes,
                       const CUmemAllocationProp *props, unsigned long long flags) {
    while (!account_charge(gpu, bytes))
        if (!pytorch_await(gpu))
            return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = WITH_ROOM(gpu, REAL(cuMemCreate)(handle, bytes, props, flags));
    if (result == CUDA_SUCCESS && !record(*handle, (struct memory){.gpu = gpu, .bytes = bytes})) {
        REAL(cuMemRelease)(*handle);
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (result != CUDA_SUCCESS)
        refund_contextless(gpu, bytes);
    room_end();
    return result;
}

/* For the Python API, which charges such memory to the job of its buffers. Here it counts as an import. */
EXPORTED CUresult gpuquota_create_for_buffers(CUmemGenericAllocationHandle *handle, size_t bytes,
                                              const CUmemAllocationProp *props) {
    struct gpu *gpu;
    CUresult result = gpu_of_device(device_of_location(&props->location), &gpu);
    if (result == CUDA_SUCCESS && (result = REAL(cuMemCreate)(handle, bytes, props, 0)) == CUDA_SUCCESS)
        record(*handle, (struct memory){.gpu = gpu, .imported = true});
    return result;
}

static bool spill(struct gpu *gpu, CUmemGenericAllocationHandle *handle, size_t bytes,
                  const CUmemAllocationProp *props) {
    struct piece piece;
    if (!piece_spill(gpu, bytes, props, &piece))
        return false;
    if (!record(piece.handle, (struct memory){.gpu = gpu, .spilled_to = piece.place, .bytes = bytes})) {
        piece_release(&piece);
        return false;
    }
    any_spilled = true;
    *handle = piece.handle;
    return true;
}

static CUresult create_or_spill(struct gpu *gpu, CUmemGenericAllocationHandle *handle, size_t bytes,
                                const CUmemAllocationProp *props) {
    account_hush(true);
    CUresult result = create(gpu, handle, bytes, props, 0);
    account_hush(false);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
        if (pytorch_will_retry())
            return result;
        bool spilled = pytorch_has_addresses(gpu, bytes) && spill(gpu, handle, bytes, props);
        result = spilled ? CUDA_SUCCESS : create(gpu, handle, bytes, props, 0);
    }
    if (result == CUDA_SUCCESS)
        pytorch_has_page(bytes);
    else
        pytorch_is_done();
    return result;
}

HOOK(cuMemRetainAllocationHandle, CUmemGenericAllocationHandle *handle, void *address) {
    CUresult result = REAL(cuMemRetainAllocationHandle)(handle, address);
    if (result == CUDA_SUCCESS) {
        pthread_mutex_lock(&lock);
        struct mapping *mapping = ranges_at(&mappings, (uintptr_t)address);
        if (mapping)
            hand_out(mapping->memory, *handle);
        pthread_mutex_unlock(&lock);
    }
    return result;
}

/* Mappings */

HOOK(cuMemMap, CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
     unsigned long long flags) {
    pytorch_is_done();
    struct mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = REAL(cuMemMap)(address, bytes, offset, handle, flags);
    pthread_mutex_lock(&lock);
    struct memory *memory = result == CUDA_SUCCESS ? ranges_at(&memories, handle) : NULL;
    *mapping = (struct mapping){{address, bytes}, memory};
    if (memory && ranges_add(&mappings, &mapping->addresses)) {
        memory->holds++;
        if (memory->imported && offset + bytes > memory->bytes) {
            account_note(memory->gpu, imported, offset + bytes - memory->bytes);
            memory->bytes = offset + bytes;
        }
    } else {
        free(mapping);
    }
    pthread_mutex_unlock(&lock);
    return result;
}

HOOK(cuMemUnmap, CUdeviceptr address, size_t bytes) {
    CUresult result = REAL(cuMemUnmap)(address, bytes);
    if (result != CUDA_SUCCESS)
        return result;
    pthread_mutex_lock(&lock);
    for (struct mapping *mapping; (mapping = ranges_first(&mappings, address, address + bytes));) {
        ranges_remove(&mappings, &mapping->addresses);
        let_go(mapping->memory);
        free(mapping);
    }
    pthread_mutex_unlock(&lock);
    return result;
}

struct gpu *virtual_spilled_from(CUdeviceptr address) {
    if (!any_spilled)
        return NULL;
    pthread_mutex_lock(&lock);
    struct mapping *mapping = ranges_at(&mappings, address);
    struct gpu *gpu = mapping && mapping->memory->spilled_to ? mapping->memory->gpu : NULL;
    pthread_mutex_unlock(&lock);
    return gpu;
}

bool virtual_is_elsewhere(CUdeviceptr address, uint64_t bytes, CUdevice device) {
    pthread_mutex_lock(&lock);
    struct mapping *mapping = ranges_first(&mappings, address, address + bytes);
    while (mapping && mapping->memory->gpu->device == device && !mapping->memory->spilled_to) {
        uint64_t next = mapping->addresses.start + mapping->addresses.length;
        mapping = next < address + bytes ? ranges_first(&mappings, next, address + bytes) : NULL;
    }
    pthread_mutex_unlock(&lock);
    return mapping != NULL;
}

/* Sharing */

HOOK(cuMemExportToShareableHandle, void *shared, CUmemGenericAllocationHandle handle,
     CUmemAllocationHandleType type, unsigned long long flags) {
    CUresult result = REAL(cuMemExportToShareableHandle)(shared, handle, type, flags);
    if (result != CUDA_SUCCESS)
        return result;
    pthread_mutex_lock(&lock);
    struct memory *memory = ranges_at(&memories, handle);
    obstacle_count(OBSTACLE_EXPORTED, !memory || !memory->exported);
    if (memory) {
        memory->exported = true;
        if (type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
            descriptors_watch(&memory->descriptors, *(int *)shared);
    }
    pthread_mutex_unlock(&lock);
    return result;
}

/* The exporter pays. The broker is told the size, since NVML may add it to this process's figure. */
HOOK(cuMemImportFromShareableHandle, CUmemGenericAllocationHandle *handle, void *shared,
     CUmemAllocationHandleType type) {
    CUresult result = REAL(cuMemImportFromShareableHandle)(handle, shared, type);
    if (result != CUDA_SUCCESS)
        return result;
    pthread_mutex_lock(&lock);
    struct memory *memory = ranges_at(&memories, *handle);
    bool known = memory && memory->handles && hand_out(memory, *handle);
    pthread_mutex_unlock(&lock);

    CUmemAllocationProp props;
    struct gpu *gpu;
    if (!known && REAL(cuMemGetAllocationPropertiesFromHandle)(&props, *handle) == CUDA_SUCCESS &&
        gpu_of_device(device_of_location(&props.location), &gpu) == CUDA_SUCCESS)
        known = record(*handle, (struct memory){.gpu = gpu, .imported = true});
    obstacle_count(OBSTACLE_IMPORTED, !known);
    return result;
}

/* Bindings */

static CUresult bound(CUresult result) {
    if (result == CUDA_SUCCESS)
        any_bound = true;
    return result;
}

HOOK(cuMulticastBindMem, CUmemGenericAllocationHandle group, size_t at, CUmemGenericAllocationHandle handle,
     size_t offset, size_t bytes, unsigned long long flags) {
    return bound(REAL(cuMulticastBindMem)(group, at, handle, offset, bytes, flags));
}

HOOK(cuMulticastBindMem_v2, CUmemGenericAllocationHandle group, CUdevice device, size_t at,
     CUmemGenericAllocationHandle handle, size_t offset, size_t bytes, unsigned long long flags) {
    return bound(REAL(cuMulticastBindMem_v2)(group, device, at, handle, offset, bytes, flags));
}

HOOK(cuMulticastBindAddr, CUmemGenericAllocationHandle group, size_t at, CUdeviceptr address, size_t bytes,
     unsigned long long flags) {
    return bound(REAL(cuMulticastBindAddr)(group, at, address, bytes, flags));
}

HOOK(cuMulticastBindAddr_v2, CUmemGenericAllocationHandle group, CUdevice device, size_t at,
     CUdeviceptr address, size_t bytes, unsigned long long flags) {
    return bound(REAL(cuMulticastBindAddr_v2)(group, device, at, address, bytes, flags));
}

HOOK(cuLogicalEndpointBindMem, cuuint32_t endpoint, CUdevice device, cuuint64_t at,
     CUmemGenericAllocationHandle handle, cuuint64_t offset, cuuint64_t bytes, unsigned long long flags) {
    return bound(REAL(cuLogicalEndpointBindMem)(endpoint, device, at, handle, offset, bytes, flags));
}

HOOK(cuLogicalEndpointBindAddr, cuuint32_t endpoint, CUdevice device, cuuint64_t at, void *address,
     cuuint64_t bytes, unsigned long long flags) {
    return bound(REAL(cuLogicalEndpointBindAddr)(endpoint, device, at, address, bytes, flags));
}

HOOK(cuMemMapArrayAsync, CUarrayMapInfo *list, unsigned count, CUstream stream) {
    return bound(REAL(cuMemMapArrayAsync)(list, count, stream));
}

HOOK(cuMemMapArrayAsync_ptsz, CUarrayMapInfo *list, unsigned count, CUstream stream) {
    return bound(REAL(cuMemMapArrayAsync_ptsz)(list, count, stream));
}

static bool retire_closed(struct gpu *gpu) {
    bool again = false;
    pthread_mutex_lock(&lock);
    for (struct memory **link = &lingering, *memory; (memory = *link);) {
        if (memory->gpu == gpu && !descriptors_open(&memory->descriptors)) {
            *link = memory->next;
            retire(memory);
        } else {
            again |= memory->gpu == gpu;
            link = &memory->next;
        }
    }
    pthread_mutex_unlock(&lock);
    return again;
}

static void trim_closed(struct gpu *gpu) {
    retire_closed(gpu);
}

static void forget_all(void) {
    memories = mappings = (struct ranges){0};
    lingering = NULL;
    pthread_mutex_init(&lock, NULL);
}

KEEPER(.trim = trim_closed, .refresh = retire_closed, .forked = forget_all)
