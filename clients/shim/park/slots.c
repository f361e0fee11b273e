#include "park/slots.h"

#include <stdatomic.h>
#include <string.h>

#include "loader/driver.h"
#include "loader/symbols.h"
#include "park/stubs.h"

static struct slot slots[STUB_COUNT];
static unsigned count;
static const char *_Atomic gap;

unsigned slots_count(void) {
    return count;
}

const struct slot *slot_at(unsigned index) {
    return &slots[index];
}

void slot_set(unsigned index, bool traps) {
    atomic_store_explicit(&stubs_slots[index], traps ? stubs_trap : slots[index].target,
                          memory_order_release);
}

const char *slots_gap(void) {
    return gap;
}

void slots_note_gap(const char *clause) {
    atomic_compare_exchange_strong(&gap, &(const char *){NULL}, clause);
}

static void *stub_of(const void *function) {
    for (unsigned index = 0; index < count; index++)
        if (slots[index].target == function)
            return stubs + index * STUB_BYTES;
    return NULL;
}

void *slots_stub_for(void *function) {
    void *stub = stub_of(function);
    if (count && !stub && slots_target_of(function) == function)
        slots_note_gap("its driver hands out a function that it does not export");
    return stub ? stub : function;
}

const void *slots_target_of(const void *function) {
    uintptr_t offset = (uintptr_t)function - (uintptr_t)stubs;
    return offset < (uintptr_t)count * STUB_BYTES ? slots[offset / (STUB_BYTES ?: 1)].target : function;
}

/* The debugger's entries, cudbg*, are no calls of the program's. */
static bool is_call(const char *name) {
    return name[0] == 'c' && name[1] == 'u' && name[2] >= 'A' && name[2] <= 'Z';
}

static void *known_stub(const char *name, void *function) {
    return is_call(name) ? stub_of(function) : NULL;
}

static void *new_stub(const char *name, void *function) {
    if (!is_call(name) || stub_of(function))
        return known_stub(name, function);
    if (count == STUB_COUNT || !STUB_BYTES) {
        slots_note_gap("its driver has more functions than the shim can stop");
        return NULL;
    }
    slots[count] = (struct slot){name, function};
    slot_set(count, false);
    return stubs + count++ * STUB_BYTES;
}

void slots_install(const void *inside_driver) {
    /* Under the audit module the shim comes first in a look-up, and programs were linked before this runs. */
    if (symbols_replace(inside_driver, new_stub) || symbols_replace(slots, new_stub) ||
        symbols_relink(inside_driver, known_stub))
        slots_note_gap("the linker's tables cannot be changed in it");
}
