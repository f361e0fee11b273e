#include "link/settings.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define PREFIX "GPUQUOTA_"
#define CLAIM_PREFIX PREFIX "CLAIM_"
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { MAX_VALUE_BYTES = 512, LATER_BYTES = 1024 /* for what is added after the variables */ };

static const char *const keys[] = {WIRE_HELLO_VARIABLES}, *const names[] = {WIRE_HELLO_NAMES};

static const char *find(char *const *environment, const char *prefix, const char *name) {
    size_t prefix_length = strlen(prefix), name_length = strlen(name);
    for (; environment && *environment; environment++) {
        if (strncmp(*environment, prefix, prefix_length) != 0)
            continue;
        const char *rest = *environment + prefix_length;
        if (strncmp(rest, name, name_length) == 0 && rest[name_length] == '=')
            return rest + name_length + 1;
    }
    return NULL;
}

const char *settings_find(char *const *environment, const char *name) {
    return find(environment, PREFIX, name);
}

char **environment_copy(char *const *environment, bool (*keep)(const char *entry)) {
    size_t count = 0, text_bytes = 0;
    for (; environment && environment[count]; count++)
        text_bytes += keep(environment[count]) ? strlen(environment[count]) + 1 : 0;
    char **copy = calloc(1, (count + 2) * sizeof *copy + text_bytes);
    if (!copy)
        return NULL;
    char *text = (char *)(copy + count + 2), *end = text + text_bytes;
    for (size_t from = 0, to = 0; from < count && environment[from]; from++) {
        size_t bytes = strlen(environment[from]) + 1;
        if (keep(environment[from]) && bytes <= (size_t)(end - text)) {
            copy[to++] = memcpy(text, environment[from], bytes);
            text += bytes;
        }
    }
    return copy;
}

static char **at_load;

static bool is_ours(const char *entry) {
    return strncmp(entry, PREFIX, strlen(PREFIX)) == 0;
}

__attribute__((constructor)) static void remember_environment(void) {
    at_load = environment_copy(environ, is_ours);
}

char *const *settings_environment(void) {
    return settings_find(at_load, "JOB") && !settings_find(environ, "JOB") ? at_load : environ;
}

static bool fits(const struct hello *hello, const char *key, const char *value, size_t spare_bytes) {
    return hello->length + strlen(key) + strnlen(value, MAX_VALUE_BYTES) + 2 + spare_bytes <= sizeof hello->text;
}

void hello_add(struct hello *hello, const char *key, const char *value) {
    if (!fits(hello, key, value, 0))
        return;
    size_t key_length = strlen(key), value_length = strnlen(value, MAX_VALUE_BYTES);
    char *at = mempcpy(hello->text + hello->length, key, key_length);
    *at++ = '=';
    at = mempcpy(at, value, value_length);
    *at++ = '\0';
    hello->length = (size_t)(at - hello->text);
}

unsigned settings_claim_count(char *const *environment) {
    unsigned count = 0;
    for (; environment && *environment; environment++)
        count += strncmp(*environment, CLAIM_PREFIX, strlen(CLAIM_PREFIX)) == 0;
    return count;
}

void hello_start(struct hello *hello, char *const *environment) {
    hello->length = 0;
    if (settings_claim_count(environment) > 1) /* only one of their folders can be mounted, so the broker refuses it */
        hello_add(hello, "many_claims", "1");
    for (size_t index = 0; index < COUNT(keys); index++) {
        const char *value = find(environment, "", names[index]);
        if (value && !fits(hello, keys[index], value, LATER_BYTES)) {
            hello_add(hello, "too_long", "1"); /* the broker refuses it: no setting is lost in silence */
            return;
        }
        if (value)
            hello_add(hello, keys[index], value);
    }
}

static const char *skip_spaces(const char *text) {
    return text + strspn(text, " \t\r\n");
}

static const char *read_number(const char *text, double *number) {
    *number = 0;
    for (; *text >= '0' && *text <= '9'; text++)
        *number = *number * 10 + (*text - '0');
    if (*text == '.')
        for (double place = 0.1; *++text >= '0' && *text <= '9'; place /= 10)
            *number += place * (*text - '0');
    return text;
}

/* The first letters tell the units of quota/sizes.py apart. */
static double unit_ms(const char *text) {
    if (strncasecmp(text, "ms", 2) == 0)
        return 1;
    const char *letters = "smhd", *found = *text ? strchr(letters, *text | 0x20) : NULL;
    return found ? (const double[]){1e3, 60e3, 3600e3, 86400e3}[found - letters] : 0;
}

uint64_t settings_wait_ms(const char *text) {
    if (!text || !*(text = skip_spaces(text)))
        return WIRE_FOREVER;
    double total_ms = 0, number;
    while (*text) {
        const char *after = read_number(text, &number), *unit = skip_spaces(after);
        if (after == text || unit_ms(unit) == 0)
            return 0;
        total_ms += number * unit_ms(unit);
        for (text = unit; (*text | 0x20) >= 'a' && (*text | 0x20) <= 'z';)
            text++;
        text = skip_spaces(text);
    }
    return total_ms < 1e15 ? (uint64_t)(total_ms + 0.5) : 0;
}

bool settings_ranked(char *const *environment) {
    static const char *const sizes[] = {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS",
                                        "MV2_COMM_WORLD_SIZE"};
    for (size_t index = 0; index < COUNT(sizes); index++) {
        const char *size = find(environment, "", sizes[index]);
        if (size && *size && strcmp(size, "1") != 0)
            return true;
    }
    return find(environment, "", "LOCAL_RANK") || find(environment, "", "PMIX_RANK");
}
