# Whatever links `old_glibc` also loads on glibc 2.28, wherever it was built.
set(baseline_h "${CMAKE_CURRENT_BINARY_DIR}/generated/glibc_baseline.h")
execute_process(
  COMMAND "${Python_EXECUTABLE}" -I "${PROJECT_SOURCE_DIR}/cmake/glibc_baseline.py"
          "${CMAKE_C_COMPILER}" "${CMAKE_OBJDUMP}" "${baseline_h}"
  RESULT_VARIABLE baseline_failed)
if(baseline_failed)
  message(FATAL_ERROR "The symbol versions of glibc could not be read. gpuquota needs glibc and objdump.")
endif()
add_library(old_glibc STATIC "${PROJECT_SOURCE_DIR}/clients/shim/loader/baseline/stat.c")
target_compile_options(old_glibc PUBLIC "SHELL:-include \"${baseline_h}\"")
# These were merged into libc in 2.34, where the linker would drop them as unused.
target_link_libraries(old_glibc INTERFACE "-Wl,--push-state,--no-as-needed,-l:libdl.so.2,-l:libpthread.so.0,--pop-state")
