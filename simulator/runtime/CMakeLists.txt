# The names of the error codes come from the header, so a new release needs no change here.
file(STRINGS "${GPUQUOTA_CUDA_INCLUDE}/driver_types.h" lines REGEX "^ *cuda(Success|Error[A-Za-z0-9]+) *= *[0-9]")
list(TRANSFORM lines REPLACE "^ *([A-Za-z0-9]+).*" "NAME(\\1)")
list(JOIN lines "\n" names)
file(CONFIGURE OUTPUT error_names.h CONTENT "${names}\n")

# Builds libcudart.so.<major>, with any further sources.
function(sim_runtime major version)
  set(target sim_runtime${major})
  configure_file(exports.map.in exports${major}.map @ONLY)
  add_library(${target} SHARED
    devices.c errors.c graphs.c kernels.c loading.c memory.c per_thread.c properties.c streams.c ${ARGN})
  target_compile_definitions(${target} PRIVATE RUNTIME_VERSION=${version})
  target_include_directories(${target} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS} pthread)
  target_link_options(${target} PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports${major}.map"
    LINKER:-Bsymbolic LINKER:--no-undefined)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME cudart SUFFIX ".so.${major}")
  install(TARGETS ${target} LIBRARY DESTINATION gpuquota/lib/sim)
endfunction()

sim_runtime(13 13000)
sim_runtime(12 12090 cuda12.c)
