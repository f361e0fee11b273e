#include "nvml/audience.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "link/settings.h"

/* These, and is_login_default, are as in clients/login.py. */
#define TOKEN_PREFIX "login-"
#define SYSTEM_SCRIPT "/etc/profile.d/gpuquota.sh"
#define USER_SCRIPT ".config/gpuquota/gpuquota.sh"

static bool script_sets(const char *path, const char *limit) {
    char wanted[128], line[256];
    bool found = false;
    snprintf(wanted, sizeof wanted, "${GPUQUOTA_LIMIT:-%s}", limit);
    FILE *script = fopen(path, "rce");
    while (script && !found && fgets(line, sizeof line, script))
        found = strstr(line, wanted);
    if (script)
        fclose(script);
    return found;
}

static bool is_login_default(void) {
    char *const *settings = settings_environment();
    const char *token = settings_find(settings, "JOB"), *limit = settings_find(settings, "LIMIT");
    const char *mark = settings_find(settings, "LOGIN_LIMIT"), *home = getenv("HOME");
    token = token ? token + strspn(token, " \t\r\n") : "";
    if (*token && strncmp(token, TOKEN_PREFIX, strlen(TOKEN_PREFIX)) != 0)
        return false;
    if (!limit)
        return true;
    if (mark && *mark)
        return strcmp(limit, mark) == 0;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/" USER_SCRIPT, home ? home : "");
    return script_sets(SYSTEM_SCRIPT, limit) || script_sets(path, limit);
}

/* cuInit is too little: a program may only count the GPUs, and then look for the emptiest. */
static bool uses_a_gpu(void) {
    static bool (*_Atomic ask)(void); /* the CUDA shim is never unloaded */
    if (!ask) {
        void *shim = dlopen("libgpuquota-cuda.so", RTLD_LAZY | RTLD_NOLOAD);
        if (shim)
            ask = (bool (*)(void))dlsym(shim, "gpuquota_uses_a_gpu");
        dlerror(); /* its absence is no error of the program's */
    }
    return ask && ask();
}

bool audience_sees_a_share(void) {
    int saved_errno = errno;
    bool sees = !is_login_default() || uses_a_gpu();
    errno = saved_errno;
    return sees;
}
