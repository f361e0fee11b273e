"""The rules: a state machine with no I/O, clock or CUDA.

Only the broker imports them, and only their face: `machine`, `inputs`, `instructions` and `overhead`.
"""
