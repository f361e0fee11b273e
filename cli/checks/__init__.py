"""The checks of `gpuquota doctor`."""
