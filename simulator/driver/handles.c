/* The handles that a program may pass in, so that a stale or wild one is an error and not a crash. */
#include "driver.h"

#include <search.h>

struct record {
    const void *handle;
    enum handle_kind kind;
    CUcontext context;
    void (*destroy)(void *);
    struct record *next, **link;
};
static void *records;
static struct record *context_records;

static int compare(const void *one, const void *other) {
    uintptr_t a = (uintptr_t)((const struct record *)one)->handle;
    uintptr_t b = (uintptr_t)((const struct record *)other)->handle;
    return (a > b) - (a < b);
}

static struct record *find(const void *handle) {
    struct record **found = tfind(&(struct record){.handle = handle}, &records, compare);
    return found ? *found : NULL;
}

void handle_add_to(CUcontext context, void *handle, enum handle_kind kind, void (*destroy)(void *)) {
    struct record *record = zeroed(sizeof *record);
    *record = (struct record){.handle = handle, .kind = kind, .context = context, .destroy = destroy};
    tsearch(record, &records, compare);
    if (!context)
        return;
    record->link = &context_records;
    if ((record->next = context_records))
        record->next->link = &record->next;
    context_records = record;
}

void handle_add(void *handle, enum handle_kind kind) {
    handle_add_to(NULL, handle, kind, NULL);
}

void handle_remove(void *handle) {
    struct record *record = find(handle);
    if (!record)
        return;
    if (record->link && (*record->link = record->next))
        record->next->link = record->link;
    tdelete(record, &records, compare);
    free(record);
}

bool handle_is(const void *handle, enum handle_kind kind) {
    struct record *record = find(handle);
    return record && record->kind == kind;
}

void handles_end(CUcontext context) {
    for (struct record **link = &context_records; *link;)
        if ((*link)->context == context)
            (*link)->destroy((void *)(*link)->handle);
        else
            link = &(*link)->next;
}
