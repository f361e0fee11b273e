"""A job is placed inside cuInit, while the program's other threads do as they like."""

import sys

import pytest

from support.loading import AUDIT

PLACED = {"LD_AUDIT": AUDIT, "python": sys.executable, "limit": "1GiB", "gpus": 1}

# Holds the array as a thread in getenv does. It is on the heap once a variable has been added.
READER = r"""
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
extern char **environ;
int main(void) {
    static char *copy[4096];
    setenv("ADDED", "1", 1);
    char **held = environ;
    size_t count = 0;
    for (; held[count]; count++)
        copy[count] = held[count];
    if (cuInit(0))
        return 1;
    int is_intact = !memcmp(held, copy, (count + 1) * sizeof *copy);
    setenv("LATER", "2", 1);
    printf("%d %s %s %s", is_intact, getenv("ADDED"), getenv("LATER"), getenv("CUDA_VISIBLE_DEVICES"));
}
"""

# Each pipe that the shim makes is inherited by a fork that lives as long as its parent.
FORKER = r"""
#define _GNU_SOURCE
#include <cuda.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
static int life[2], forks;
int pipe2(int ends[2], int flags) {
    int result = syscall(SYS_pipe2, ends, flags);
    if (forks++, !fork()) {
        close(life[1]);
        _exit(read(life[0], &flags, 1));
    }
    return result;
}
int main(void) {
    if (syscall(SYS_pipe2, life, 0) || cuInit(0))
        return 1;
    printf("%d", forks);
}
"""


@pytest.mark.parametrize("device_ids", ["uuid", "index"])
def test_environment_that_another_thread_is_reading_stays_whole(box, device_ids):
    shown = box.machine.uuid(0) if device_ids == "uuid" else 0
    assert box.run(box.compile(READER), device_ids=device_ids, **PLACED).stdout == f"1 1 2 {shown}"


def test_fork_during_the_survey_of_the_cards_does_not_hold_up_cuinit(box):
    box.serve()
    assert int(box.run(box.compile(FORKER, "-rdynamic"), **PLACED).stdout) > 0
