#include "loader.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int not_open(void) {
    return not_initialised;
}

/* A jump leaves every argument as it is, whatever the function takes. */
#ifdef __x86_64__
#define JUMP(slot) "jmp *" slot "(%rip)\n"
#else
/* The hint marks a target of indirect calls, for a build with branch protection. */
#define JUMP(slot) "hint #34\nadrp x16, " slot "\nldr x16, [x16, :lo12:" slot "]\nbr x16\n"
#endif
#define FUNCTION(label, slot) ".globl " label "\n.type " label ", %function\n" label ":\n" JUMP(slot)
#define CODE(text) __asm__(".pushsection .text\n.balign 4\n" text ".popsection");

#define BOTH(name, target)                                                                                   \
    void *slot_##name = (void *)not_open;                                                                    \
    extern char exported_##name[] __asm__(#name) __attribute__((visibility("default")));                     \
    extern char unnamed_##name[] __attribute__((visibility("hidden")));                                      \
    CODE(".hidden unnamed_" #name "\n" FUNCTION("unnamed_" #name, target #name))
#define OWN(name) BOTH(name, "own_slot_") void *own_slot_##name = exported_##name;
#define STUB(name) BOTH(name, "slot_") CODE(FUNCTION(#name, "slot_" #name))
#include STUBS
#undef OWN
#undef STUB

#define OWN(name) {#name, &slot_##name, exported_##name, unnamed_##name},
#define STUB(name) {#name, &slot_##name, exported_##name, unnamed_##name},
static const struct stub {
    const char *name;
    void **slot, *exported, *unnamed;
} stubs[] = {
#include STUBS
    {0}};

static void open_inner(void) {
    Dl_info own;
    char file[PATH_MAX], path[2 * PATH_MAX];
    struct machine *machine = machine_of_environment();
    void *inner = NULL;
    if (dladdr(stubs, &own) && realpath(own.dli_fname, file)) {
        char *slash = strrchr(file, '/');
        snprintf(path, sizeof path, "%.*s/..%s", (int)(slash - file), file, slash);
        bool is_global = machine && machine_switch(machine, SWITCH_LOADER_SCOPE) == LOADER_SCOPE_GLOBAL;
        inner = dlopen(path, RTLD_NOW | (is_global ? RTLD_GLOBAL : RTLD_LOCAL));
    }
    if (!inner) {
        say("the loader cannot open its inner library");
        abort();
    }
    for (const struct stub *stub = stubs; stub->name; stub++)
        *stub->slot = dlsym(inner, stub->name);
}

static void need_inner(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_inner);
}

__attribute__((constructor)) static void open_at_load(void) {
    struct machine *machine = machine_of_environment();
    if (machine && machine_switch(machine, SWITCH_LOADER) == LOADER_AT_LOAD)
        need_inner();
}

void *inner_function(const char *name) {
    need_inner();
    const struct stub *stub = stubs;
    while (strcmp(stub->name, name) != 0)
        stub++;
    return *stub->slot;
}

static const struct stub *stub_of(void *function) {
    const struct stub *stub = stubs;
    while (stub->name && *stub->slot != function)
        stub++;
    return stub;
}

void *exported_stub(void *function) {
    return stub_of(function)->exported ?: function;
}

void *unnamed_stub(void *function) {
    return stub_of(function)->unnamed ?: function;
}
