/* What the generated entries.c is made of. */
#pragma once

#include "driver.h"

enum call_kind { CALL_ANYTIME, CALL_UNLOCKED, CALL_LOCKED, CALL_CHECKPOINT };

struct entry {
    const char *name;
    int version;
    bool per_thread;
    int feature; /* its bit in release_lacks, or 0 */
    void *function;
};
extern const struct entry entries[]; /* sorted by name and version */

struct error_name {
    CUresult error;
    const char *name;
};
extern const struct error_name error_names[];

enum { FEATURE_POOLS = 1, FEATURE_CHECKPOINTS = 2 }; /* as in entries.py */
extern const int release_version, release_lacks;

CUresult call_begins(const char *symbol, enum call_kind kind, bool per_thread);
CUresult call_ends(const char *symbol, enum call_kind kind, CUresult result);
CUresult call_refused(const char *symbol);

static inline bool call_is_plain(enum call_kind kind) {
    return kind == CALL_UNLOCKED && driver.ready && !driver.gate && !calls_are_watched(driver.machine);
}

#define EXPORTED_AS(symbol) __asm__(#symbol) __attribute__((visibility("default")))

#define ENTRY(symbol, kind, per_thread, call, ...)                                                           \
    CUresult entry_##symbol(__VA_ARGS__) EXPORTED_AS(symbol);                                                \
    CUresult entry_##symbol(__VA_ARGS__) {                                                                   \
        if (call_is_plain(kind))                                                                             \
            return call;                                                                                     \
        return call_begins(#symbol, kind, per_thread) ?: call_ends(#symbol, kind, call);                     \
    }

#define REFUSED(symbol)                                                                                      \
    CUresult entry_##symbol(void) EXPORTED_AS(symbol);                                                       \
    CUresult entry_##symbol(void) {                                                                          \
        return call_refused(#symbol);                                                                        \
    }
