"""gpuquota inside other programs: Ray and IPython."""
