add_subdirectory(runtime)

set(CMAKE_C_VISIBILITY_PRESET hidden)
set(here "${CMAKE_CURRENT_SOURCE_DIR}")
set(generated "${CMAKE_CURRENT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${generated}")

# Builds `name`, and installs it in gpuquota/lib/sim/<folder>.
function(sim_library target folder name)
  add_library(${target} SHARED ${ARGN})
  target_link_libraries(${target} PRIVATE sim_card)
  target_link_options(${target} PRIVATE LINKER:-Bsymbolic)
  set_target_properties(${target} PROPERTIES
    PREFIX "" SUFFIX "" OUTPUT_NAME "${name}" LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/lib/${folder}")
  install(TARGETS ${target} LIBRARY DESTINATION "gpuquota/lib/sim/${folder}")
endfunction()

add_custom_command(
  OUTPUT "${generated}/switches.h"
  COMMAND "${Python_EXECUTABLE}" -I "${here}/switches.py" "${generated}/switches.h"
  DEPENDS switches.py)
add_library(sim_card STATIC
  card/cgroups.c card/faults.c card/ledger.c card/machine.c card/objects.c card/processes.c
  "${generated}/switches.h")
target_include_directories(sim_card PUBLIC "${here}" "${generated}")
target_link_libraries(sim_card PUBLIC pthread ${CMAKE_DL_LIBS})

sim_library(sim_control "" libcontrol.so card/control.c)
sim_library(sim_device_files "" libdevice-files.so device_files/stat.c)
sim_library(sim_host_memory "" libhost-memory.so device_files/meminfo.c)

file(STRINGS "${GPUQUOTA_CUDA_INCLUDE}/cuda.h" cuda_version REGEX "^#define CUDA_VERSION ")
string(REGEX MATCH "[0-9]+" cuda_version "${cuda_version}")
sim_library(sim_nvml "" libnvidia-ml.so.1 nvml/devices.c nvml/library.c nvml/monitors.c nvml/processes.c)
target_compile_definitions(sim_nvml PRIVATE HEADER_CUDA_VERSION=${cuda_version})

# One driver's code, linked four times with different exports.
set(releases current no_checkpoint no_async cuda11)
file(GLOB driver_sources CONFIGURE_DEPENDS driver/*.c)
list(TRANSFORM releases REPLACE ".+" "${generated}/\\0.c" OUTPUT_VARIABLE release_sources)
add_custom_command(
  OUTPUT "${generated}/entries.c" "${generated}/entries.h" ${release_sources}
  COMMAND "${Python_EXECUTABLE}" -I "${here}/driver/entries.py" "${GPUQUOTA_CUDA_INCLUDE}" "${generated}"
  DEPENDS driver/entries.py ${driver_sources})
add_library(sim_driver OBJECT ${driver_sources} "${generated}/entries.c")
target_link_libraries(sim_driver PRIVATE sim_card)
foreach(release ${releases})
  string(REPLACE current "" folder "${release}")
  sim_library(sim_driver_${release} "${folder}" libcuda.so.1 "${generated}/${release}.c")
  target_link_libraries(sim_driver_${release} PRIVATE sim_driver)
  target_link_options(sim_driver_${release} PRIVATE "LINKER:--version-script=${generated}/${release}.map")
endforeach()

add_subdirectory(layers)
