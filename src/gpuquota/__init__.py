"""Per-job GPU memory limits."""

__version__ = "0.1.0"
