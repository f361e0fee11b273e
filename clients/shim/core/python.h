/* Calls into clients/pressure.py, if the process is a Python. Both wait for the interpreter's lock. */
#pragma once
#include <stdbool.h>

/* Waits for the GPU and has PyTorch give back its cache, unless the process may be communicating, which
 * it then says if it `explains`. False if a capture is underway, so that it must be tried again. */
bool python_drop_cache(bool explains);

/* Runs the `on_pressure` callbacks. False if there are none. */
bool python_run_callbacks(void);
