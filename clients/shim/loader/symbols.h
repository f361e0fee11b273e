/* Changes what the dynamic linker answers for one exported name. No code is touched, and no file. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct loaded_file {
    const char *path;   /* empty for the program itself */
    const char *soname; /* NULL where it has none */
    uintptr_t start, end;
    uintptr_t code_start, code_end;
};

/* Describes the loaded object that holds the address `inside`. False if there is none. */
bool symbol_file(const void *inside, struct loaded_file *file);

/* Makes `name`, in the loaded object that holds the address `inside`, stand for `target`. With a NULL
 * target the object no longer exports it. Returns 0 or an errno value: ENOENT if it has no such name. */
int symbol_redirect(const void *inside, const char *name, const void *target);

/* Gives what a function of this name and address is to be replaced with, or NULL. */
typedef void *symbol_replacer(const char *name, void *function);

/* As symbol_redirect, for all the functions that the object exports. */
int symbols_replace(const void *inside, symbol_replacer *replace);

/* The same for what the linker has bound already, in every object but the one that holds `spared`. */
int symbols_relink(const void *spared, symbol_replacer *replace);
