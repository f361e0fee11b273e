#include "memory/backing.h"

#include "loader/driver.h"

DRIVER_FUNCTION(cuMemFree_v2);

CUresult block_release(CUdeviceptr address) {
    return REAL(cuMemFree_v2)(address);
}
