/* Decides, as the shim is attached and before the program has looked anything up, whether there is a gate. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "link/folder.h"
#include "link/settings.h"
#include "loader/driver.h"
#include "park/calls.h"
#include "park/slots.h"

static bool is_set(const char *name) {
    const char *value = settings_find(settings_environment(), name);
    return value && value[strspn(value, " \t\r\n")];
}

/* Only a hint, for the job that will start the broker: that broker decides, and a needless gate is harmless.
 */
static bool config_speaks_of_parking(void) {
    const char *named = getenv("GPUQUOTA_CONFIG"), *base = getenv("XDG_CONFIG_HOME"), *home = getenv("HOME");
    char path[PATH_MAX], line[512];
    if (named && *named)
        snprintf(path, sizeof path, "%s", named);
    else if (base && *base == '/')
        snprintf(path, sizeof path, "%s/gpuquota/config.toml", base);
    else
        snprintf(path, sizeof path, "%s/.config/gpuquota/config.toml", home ? home : "");
    struct stat found;
    FILE *config = stat(path, &found) == 0 && S_ISREG(found.st_mode) ? fopen(path, "re") : NULL;
    bool speaks = false;
    while (config && !speaks && fgets(line, sizeof line, config)) {
        line[strcspn(line, "#")] = '\0';
        speaks = strstr(line, "action") && (strstr(line, "\"park\"") || strstr(line, "'park'"));
    }
    if (config)
        fclose(config);
    return speaks;
}

static bool policy_is_to_park(void) {
    static struct folder folder;
    folder_choose_path(&folder, settings_environment());
    return folder_has(&folder, WIRE_PARKING_NAME) ||
           (folder_is_own(&folder) && config_speaks_of_parking() && !folder_has_listener(&folder));
}

static void attached(const void *inside_driver) {
    const char *job_parks = settings_find(settings_environment(), "JOB_PARKS");
    if (driver_inner_path() ||
        !(is_set("PARK_AFTER") || (job_parks && strcmp(job_parks, "1") == 0) || policy_is_to_park()))
        return;
    slots_install(inside_driver);
    calls_begin();
}

__attribute__((constructor)) static void await_attachment(void) {
    driver_attached = attached;
}

/* For gpuquota.limit(), which cannot bring a gate about later. */
EXPORTED int gpuquota_has_gates(void) {
    return slots_count() > 0;
}
