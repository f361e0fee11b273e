/* The machine code of the gate. A stub jumps through its slot, which holds a function or `stubs_trap`. */
#pragma once

#define STUB_COUNT 2048 /* the driver has about 700 functions */

#if defined(__x86_64__)
#define STUB_BYTES 16
#define REGISTER_WORDS 6
#elif defined(__aarch64__)
#define STUB_BYTES 32
#define REGISTER_WORDS 8
#else
#define STUB_BYTES 0 /* there are none */
#define REGISTER_WORDS 1
#endif

#include <stdint.h>

#define HIDDEN __attribute__((visibility("hidden")))

extern HIDDEN char stubs[], stubs_trap[];
extern HIDDEN void *_Atomic stubs_slots[STUB_COUNT];

/* The trap calls this with the stub's index, the integer registers and the caller's stack arguments. It then
 * jumps to the result with the arguments as they were, or after NULL returns `registers[0]`. */
extern HIDDEN void *(*stubs_handler)(unsigned index, uint64_t *registers, const uint64_t *stack);
