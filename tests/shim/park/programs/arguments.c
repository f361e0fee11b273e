/* Passes every kind of argument through a stub, with and without the trap, whose handler spoils the
 * registers. */
#include <execinfo.h>
#include <stdio.h>

#include "park/stubs.h"

typedef int many(long, long, long, long, long, long, long, long, long, long, double, double, double, double,
                 double, double, double, float, double);

static int print(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, double k,
                 double l, double m, double n, double o, double p, double q, float r, double s) {
    printf("%ld %ld %ld %ld %ld %ld %ld %ld %ld %ld %g %g %g %g %g %g %g %g %g\n", a, b, c, d, e, f, g, h, i,
           j, k, l, m, n, o, p, q, r, s);
    return 7;
}

static void *pass_on(unsigned index, uint64_t *registers, const uint64_t *stack) {
    printf("stub %u has %lu first, and on the stack %lu; ", index, registers[0], stack[0] - REGISTER_WORDS);
    snprintf(NULL, 0, "%d%d%d%d%d%g%g%g%g%g%g%g%g", 0, 0, 0, 0, 0, .0, .0, .0, .0, .0, .0, .0, .0);
    return print;
}

static void *answer(unsigned index, uint64_t *registers, const uint64_t *stack) {
    (void)index, (void)stack;
    void *frames[8];
    printf("%s\n", backtrace(frames, 8) > 3 ? "unwinds" : "does not unwind");
    registers[0] = 46;
    return NULL;
}

static void call(unsigned index, void *slot) {
    stubs_slots[index] = slot;
    many *stub = (many *)(stubs + index * STUB_BYTES);
    printf("gave %d\n", stub(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19));
}

int main(void) {
    call(0, print);
    stubs_handler = pass_on;
    call(STUB_COUNT - 1, stubs_trap);
    stubs_handler = answer;
    call(1, stubs_trap);
}
