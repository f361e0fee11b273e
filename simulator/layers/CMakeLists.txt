# Builds a thin loader for the library `inner`, which is in gpuquota/lib/sim/<folder>, into <folder>/loader.
function(sim_loader inner folder name source)
  set(stubs "${CMAKE_CURRENT_BINARY_DIR}/${inner}.h")
  add_custom_command(
    OUTPUT "${stubs}"
    COMMAND "${Python_EXECUTABLE}" -I "${CMAKE_CURRENT_SOURCE_DIR}/stubs.py"
            "${CMAKE_NM}" "$<TARGET_FILE:${inner}>" "${CMAKE_CURRENT_SOURCE_DIR}/${source}" "${stubs}"
    DEPENDS stubs.py ${source} ${inner})
  sim_library(${inner}_loader "${folder}/loader" ${name} loader.c ${source} "${stubs}")
  target_compile_definitions(${inner}_loader PRIVATE STUBS="${stubs}" ${ARGN})
  # Link-time optimisation cannot see what the stubs, which are assembly, refer to.
  target_compile_options(${inner}_loader PRIVATE -fno-lto)
  set_target_properties(${inner}_loader PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${inner}")
endfunction()

sim_loader(sim_nvml . libnvidia-ml.so.1 nvml.c)
sim_loader(sim_driver_current . libcuda.so.1 cuda.c HAS_RESOLVERS)
sim_loader(sim_driver_no_checkpoint no_checkpoint libcuda.so.1 cuda.c HAS_RESOLVERS)
sim_loader(sim_driver_no_async no_async libcuda.so.1 cuda.c HAS_RESOLVERS)
sim_loader(sim_driver_cuda11 cuda11 libcuda.so.1 cuda.c)
