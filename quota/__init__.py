"""The rules: sizes, ledger, admission, messages and errors. No I/O, clock or CUDA."""
