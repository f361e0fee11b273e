/* Changes what the dynamic linker answers for one exported name. No code is touched, and no file. */
#pragma once

/* Makes `name`, in the loaded object that holds the address `inside`, stand for `target`. With a NULL
 * target the object no longer exports it. Returns 0 or an errno value. */
int symbol_redirect(const void *inside, const char *name, const void *target);
