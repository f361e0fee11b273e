/* Every entry is a landing pad for CET or BTI, which older processors skip. The index travels in a register
 * that no call preserves and none passes an argument in. */
#include "park/stubs.h"

void *_Atomic stubs_slots[STUB_COUNT];
void *(*stubs_handler)(unsigned index, uint64_t *registers, const uint64_t *stack);

#define TEXT_OF(number) #number
#define NUMBER(macro) TEXT_OF(macro)
#define BEGIN(name)                                                                                          \
    ".balign 32\n.globl " name "\n.hidden " name "\n.type " name ", %function\n" name ":\n.cfi_startproc\n"
#define END(name) ".cfi_endproc\n.size " name ", . - " name "\n"

// clang-format off
#if defined(__x86_64__)
#define LANDING ".byte 0xf3, 0x0f, 0x1e, 0xfa\n" /* endbr64 */

__asm__(".pushsection .text\n"
        BEGIN("stubs")
        ".set .Lindex, 0\n"
        ".rept " NUMBER(STUB_COUNT) "\n"
            LANDING
            "movl $.Lindex, %r11d\n"
            "jmp *stubs_slots + 8 * .Lindex(%rip)\n"
            ".balign " NUMBER(STUB_BYTES) "\n"
            ".set .Lindex, .Lindex + 1\n"
        ".endr\n"
        END("stubs")

        BEGIN("stubs_trap")
        LANDING
        "subq $200, %rsp\n"
        ".cfi_adjust_cfa_offset 200\n"
        "movq %rdi, 0(%rsp); movq %rsi, 8(%rsp); movq %rdx, 16(%rsp); movq %rcx, 24(%rsp)\n"
        "movq %r8, 32(%rsp); movq %r9, 40(%rsp); movq %rax, 48(%rsp)\n"
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7\n" "movups %xmm\\n, 64 + 16 * \\n(%rsp)\n" ".endr\n"
        "movl %r11d, %edi; movq %rsp, %rsi; leaq 208(%rsp), %rdx\n"
        "call *stubs_handler(%rip)\n"
        "movq %rax, %r11\n"
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7\n" "movups 64 + 16 * \\n(%rsp), %xmm\\n\n" ".endr\n"
        "movq 0(%rsp), %rdi; movq 8(%rsp), %rsi; movq 16(%rsp), %rdx; movq 24(%rsp), %rcx\n"
        "movq 32(%rsp), %r8; movq 40(%rsp), %r9; movq 48(%rsp), %rax\n"
        "addq $200, %rsp\n"
        ".cfi_adjust_cfa_offset -200\n"
        "testq %r11, %r11\n"
        "jz 1f\n"
        "jmp *%r11\n"
        "1: movq %rdi, %rax\n"
        "ret\n"
        END("stubs_trap")
        ".popsection\n");

#elif defined(__aarch64__)
#define LANDING "hint 34\n" /* bti c, which a jump through x16 or x17 may land on too */

__asm__(".pushsection .text\n"
        BEGIN("stubs")
        ".set .Lindex, 0\n"
        ".rept " NUMBER(STUB_COUNT) "\n"
            LANDING
            "adrp x17, stubs_slots + 8 * .Lindex\n"
            "ldr x17, [x17, :lo12:stubs_slots + 8 * .Lindex]\n"
            "mov x16, .Lindex\n"
            "br x17\n"
            ".balign " NUMBER(STUB_BYTES) "\n"
            ".set .Lindex, .Lindex + 1\n"
        ".endr\n"
        END("stubs")

        BEGIN("stubs_trap")
        LANDING
        "stp x29, x30, [sp, -224]!\n"
        ".cfi_def_cfa_offset 224; .cfi_offset x29, -224; .cfi_offset x30, -216\n"
        "mov x29, sp\n"
        "stp x0, x1, [sp, 16]; stp x2, x3, [sp, 32]; stp x4, x5, [sp, 48]; stp x6, x7, [sp, 64]\n"
        "str x8, [sp, 80]\n"
        "stp q0, q1, [sp, 96]; stp q2, q3, [sp, 128]; stp q4, q5, [sp, 160]; stp q6, q7, [sp, 192]\n"
        "mov w0, w16; add x1, sp, 16; add x2, sp, 224\n"
        "adrp x17, stubs_handler; ldr x17, [x17, :lo12:stubs_handler]\n"
        "blr x17\n"
        "mov x17, x0\n"
        "ldp q0, q1, [sp, 96]; ldp q2, q3, [sp, 128]; ldp q4, q5, [sp, 160]; ldp q6, q7, [sp, 192]\n"
        "ldp x0, x1, [sp, 16]; ldp x2, x3, [sp, 32]; ldp x4, x5, [sp, 48]; ldp x6, x7, [sp, 64]\n"
        "ldr x8, [sp, 80]\n"
        "ldp x29, x30, [sp], 224\n"
        ".cfi_def_cfa_offset 0; .cfi_restore x29; .cfi_restore x30\n"
        "cbz x17, 1f\n"
        "br x17\n"
        "1: ret\n"
        END("stubs_trap")
        ".popsection\n");

#else
char stubs[1], stubs_trap[1];
#endif
// clang-format on
