"""The rules: a state machine with no I/O, clock or CUDA.

Only the broker imports them, and only their face: `machine`, `recovery`, `inputs`, `instructions`
and `overhead`.
"""
