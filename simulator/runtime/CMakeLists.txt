# The names of the error codes come from the header, so a new release needs no change here.
file(STRINGS "${GPUQUOTA_CUDA_INCLUDE}/driver_types.h" lines REGEX "^ *cuda(Success|Error[A-Za-z0-9]+) *= *[0-9]")
list(TRANSFORM lines REPLACE "^ *([A-Za-z0-9]+).*" "NAME(\\1)")
list(JOIN lines "\n" names)
file(CONFIGURE OUTPUT error_names.h CONTENT "${names}\n")

add_library(sim_runtime SHARED
  devices.c errors.c graphs.c kernels.c loading.c memory.c per_thread.c streams.c)
target_include_directories(sim_runtime PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(sim_runtime PRIVATE ${CMAKE_DL_LIBS} pthread)
target_link_options(sim_runtime PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map" LINKER:-Bsymbolic LINKER:--no-undefined)
set_target_properties(sim_runtime PROPERTIES OUTPUT_NAME cudart SUFFIX ".so.13")
install(TARGETS sim_runtime LIBRARY DESTINATION gpuquota/lib/sim)
