"""Shows that a sanitized build catches faults. Only scripts/sanitize runs this file.

Each program is built with no sanitizer, and gives the driver a bad pointer. So a report can only
come from the instrumented code that uses it: the shim's, or the simulator's.
"""

import os
import re

import pytest

PROGRAM = """
#include <cuda.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

CUmemAllocationProp *place;
CUmemGenericAllocationHandle handle;
pthread_t thread;

void *scribble(void *unused) {
    cuDriverGetVersion((int *)&place->location);
    return unused;
}

int main(void) {
    if (cuInit(0))
        return 9;
    %s;
    %s;
    return 0;
}
"""
# By the folder whose code is the first to touch `place`.
CALLS = {"clients/shim/": "cuMemCreate(&handle, 2 << 20, place, 0)", "simulator/": "scribble(NULL)"}
FAULTS = {
    "address,undefined": {
        "heap-buffer-overflow": "place = malloc(8)",
        "misaligned address": "place = (void *)((char *)calloc(1, 64) + 1)",
    },
    "thread": {"data race": "place = calloc(1, 64); pthread_create(&thread, NULL, scribble, NULL); sleep(1)"},
}[os.environ["GPUQUOTA_TEST_SANITIZER"]]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("folder", CALLS)
def test_a_planted_fault_is_reported(box, folder, fault):
    program = box.compile(PROGRAM % (FAULTS[fault], CALLS[folder]))
    aside = {
        name: f"{os.environ[name]}:log_path={box.folder}/report"
        for name in ("ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS")
    }
    box.serve()
    done = box.gpuquota("run", "--limit", "1GiB", "--", program, check=False, **aside)
    report = done.stderr + "".join(path.read_text() for path in box.folder.glob("report*"))
    assert done.returncode not in (0, 9)
    assert fault in report
    assert re.search(f"#0 .*{folder}", report), report
