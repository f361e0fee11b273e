"""One module for each `gpuquota integrate NAME`. Each has `guide(choices)`, which changes nothing."""
