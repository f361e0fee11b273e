"""The gpuquota command, which puts the other packages together."""
