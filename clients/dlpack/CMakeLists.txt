# A module, since the interpreter that loads it supplies Python's symbols.
add_library(gpuquota-dlpack MODULE dlpack.c)
install(TARGETS gpuquota-dlpack LIBRARY DESTINATION gpuquota/lib)
