"""What gpuquota costs. Run it with `make bench`; docs/performance.md has the method and the figures."""
