/* Starting NVML. */
#include "link/python_view.h"
#include "loader/driver.h"

/* A loader may open its inner library here. */
static nvmlReturn_t started(nvmlReturn_t result) {
    driver_follow_global();
    return result;
}

HOOK_OUTER(nvmlInit, void) {
    python_view_before_nvml();
    return started(REAL(nvmlInit)());
}

HOOK_OUTER(nvmlInit_v2, void) {
    return started(REAL(nvmlInit_v2)());
}

HOOK_OUTER(nvmlInitWithFlags, unsigned flags) {
    return started(REAL(nvmlInitWithFlags)(flags));
}
