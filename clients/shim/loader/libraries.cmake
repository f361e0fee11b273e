# The libraries that put a shim between a program and NVIDIA's libraries. docs/loading.md says how.
set(GPUQUOTA_LOADER "${CMAKE_CURRENT_LIST_DIR}")
set(GPUQUOTA_ATTACH_SOURCES "${GPUQUOTA_LOADER}/driver.c" "${GPUQUOTA_LOADER}/symbols.c")

target_link_libraries(shim_link PUBLIC old_glibc)

# Gives `target` its file name and SONAME, and installs it in gpuquota/lib/<folder>.
function(gpuquota_library target folder name)
  set_target_properties(${target} PROPERTIES
    PREFIX "" SUFFIX "" OUTPUT_NAME "${name}" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/${folder}"
    C_VISIBILITY_PRESET hidden SKIP_BUILD_RPATH ON)
  target_link_options(${target} PRIVATE "LINKER:-z,now,-z,nodelete,-z,noexecstack,-Bsymbolic")
  install(TARGETS ${target} LIBRARY DESTINATION "gpuquota/lib/${folder}")
endfunction()

# Makes `shim` lib/libgpuquota-<kind>.so, and builds the front that stands for NVIDIA's `soname`.
function(gpuquota_shim shim kind soname)
  gpuquota_library(${shim} "" "libgpuquota-${kind}.so")
  target_link_libraries(${shim} PRIVATE old_glibc)

  # Only lends the front a name to depend on. The audit module says which file that is.
  add_library(real_${kind} SHARED "${GPUQUOTA_LOADER}/front/empty.c")
  set_target_properties(real_${kind} PROPERTIES PREFIX "" SUFFIX "" OUTPUT_NAME "gpuquota-real-${kind}")

  add_library(front_${kind} SHARED "${GPUQUOTA_LOADER}/front/front.c")
  gpuquota_library(front_${kind} front "${soname}")
  target_compile_definitions(front_${kind} PRIVATE
    SHIM_NAME="libgpuquota-${kind}.so" REAL_NAME="gpuquota-real-${kind}")
  target_link_options(front_${kind} PRIVATE "LINKER:--no-as-needed")
  target_link_libraries(front_${kind} PRIVATE ${shim} real_${kind} old_glibc)
endfunction()

file(GLOB audit_sources CONFIGURE_DEPENDS "${GPUQUOTA_LOADER}/audit/*.c")
add_library(audit SHARED ${audit_sources})
gpuquota_library(audit "" libgpuquota-audit.so)
target_compile_options(audit PRIVATE -ffreestanding -fno-stack-protector -fno-sanitize=all -fplt)
# Lazily bound, which is how lazy.c learns where the linker's resolver is.
target_link_options(audit PRIVATE -nostdlib -fno-sanitize=all "LINKER:--no-undefined,-z,lazy")
# Every process pays for each mapping and each page. So there are two segments, and the small variables lie
# together, apart from the large buffers.
target_compile_options(audit PRIVATE -fdata-sections)
target_link_options(audit PRIVATE "LINKER:--sort-section=alignment,-z,noseparate-code,-z,norelro")
install(FILES "${GPUQUOTA_LOADER}/audit/valgrind.supp" "${GPUQUOTA_LOADER}/audit/apptainer.sh"
  DESTINATION gpuquota/lib)

add_library(refusal SHARED "${GPUQUOTA_LOADER}/refusal/refusal.c" ${GPUQUOTA_ATTACH_SOURCES})
gpuquota_library(refusal refusal libcuda.so.1)
target_link_libraries(refusal PRIVATE old_glibc)

install(FILES "${GPUQUOTA_LOADER}/../../gpuquota.pth" DESTINATION .)

gpuquota_shim(shim cuda libcuda.so.1)

file(GLOB nvml_sources CONFIGURE_DEPENDS "${GPUQUOTA_LOADER}/../nvml/*.c")
add_library(nvml_shim SHARED ${nvml_sources} ${GPUQUOTA_ATTACH_SOURCES})
target_compile_definitions(nvml_shim PRIVATE GPUQUOTA_NVML)
target_link_libraries(nvml_shim PRIVATE shim_link)
gpuquota_shim(nvml_shim nvml libnvidia-ml.so.1)
