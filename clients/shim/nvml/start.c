/* Starting NVML. */
#include "loader/driver.h"

/* A loader may open its inner library here. */
static nvmlReturn_t started(nvmlReturn_t result) {
    driver_follow_global();
    return result;
}

HOOK_OUTER(nvmlInit, void) {
    return started(REAL(nvmlInit)());
}

HOOK_OUTER(nvmlInit_v2, void) {
    return started(REAL(nvmlInit_v2)());
}

HOOK_OUTER(nvmlInitWithFlags, unsigned flags) {
    return started(REAL(nvmlInitWithFlags)(flags));
}
