"""The Python API, and the command's way to the broker."""
