/* What the audit module gives a program that asks for NVIDIA's library: an empty one of that name, which
 * depends on the shim and then on the real library. A look-up finds a hook if there is one, and
 * otherwise the real library's own function. */
#include <dlfcn.h>
#include <stddef.h>

__attribute__((constructor)) static void attach(void) {
    /* By handle, since the shims for the driver and for NVML both export this name. */
    void *shim = dlopen(SHIM_NAME, RTLD_LAZY | RTLD_NOLOAD);
    int (*attach_to)(const char *) = shim ? (int (*)(const char *))dlsym(shim, "gpuquota_attach") : NULL;
    /* A failure does no harm here: the shim comes before the real library in every look-up. */
    if (attach_to)
        attach_to(REAL_NAME);
}
