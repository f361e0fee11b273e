set(wire_py "${PROJECT_SOURCE_DIR}/quota/wire.py")
set(wire_h "${CMAKE_CURRENT_BINARY_DIR}/generated/wire.h")
add_custom_command(
  OUTPUT "${wire_h}"
  COMMAND "${Python_EXECUTABLE}" -I "${PROJECT_SOURCE_DIR}/cmake/wire_header.py" "${wire_py}" "${wire_h}"
  DEPENDS "${wire_py}" "${PROJECT_SOURCE_DIR}/quota/options.py" "${PROJECT_SOURCE_DIR}/quota/tree.py"
          "${PROJECT_SOURCE_DIR}/cmake/wire_header.py")

# The shim carries pressure.py, for Pythons that lack the package.
set(pressure_py "${PROJECT_SOURCE_DIR}/clients/pressure.py")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${pressure_py}")
file(READ "${pressure_py}" pressure_hex HEX)
string(REGEX REPLACE "(..)" "\\\\x\\1" pressure_text "${pressure_hex}")
file(CONFIGURE OUTPUT generated/pressure_py.h CONTENT "static const char pressure_py[] = \"@pressure_text@\";\n" @ONLY)

set(CMAKE_C_VISIBILITY_PRESET hidden)

# Reaching the broker, with no CUDA in it. The NVML shim links this too.
file(GLOB link_sources CONFIGURE_DEPENDS link/*.c)
add_library(shim_link STATIC ${link_sources} "${wire_h}")
target_include_directories(shim_link PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}" "${CMAKE_CURRENT_BINARY_DIR}/generated")
target_link_libraries(shim_link PUBLIC pthread)

# Keepers register in the order of linking, which one glob would leave to the folders' names.
foreach(folder core loader memory hooks spill park)
  file(GLOB folder_sources CONFIGURE_DEPENDS ${folder}/*.c)
  list(APPEND shim_sources ${folder_sources})
endforeach()
add_library(shim SHARED ${shim_sources})
target_link_libraries(shim PRIVATE shim_link ${CMAKE_DL_LIBS})
# An allocation passes through a dozen small functions in several files. One partition keeps the symbol
# versions that glibc_baseline.h asks for beside their uses.
if(CMAKE_C_COMPILER_ID STREQUAL "GNU" AND NOT CMAKE_C_FLAGS MATCHES "-fsanitize")
  target_compile_options(shim PRIVATE -O3 -flto)
  target_link_options(shim PRIVATE -O3 -flto -flto-partition=none)
  set_source_files_properties(park/stubs.c PROPERTIES COMPILE_OPTIONS -fno-lto)  # which cannot read assembly
endif()
# Its threads and its exit and fork handlers must outlast a dlclose.
target_link_options(shim PRIVATE "LINKER:-z,nodelete")

# The shim's name and place, and the libraries that put it before the driver.
include(loader/libraries.cmake OPTIONAL)

# The program that asks the driver about its caller's cards.
add_executable(gpuquota-cards cards/cards.c "${wire_h}")
add_dependencies(gpuquota-cards shim_link)
target_include_directories(gpuquota-cards PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}" "${CMAKE_CURRENT_BINARY_DIR}/generated")
target_compile_options(gpuquota-cards PRIVATE -fno-sanitize=all)
target_link_options(gpuquota-cards PRIVATE -fno-sanitize=all "LINKER:--wrap=__libc_start_main")
target_link_libraries(gpuquota-cards PRIVATE old_glibc)
install(TARGETS gpuquota-cards RUNTIME DESTINATION gpuquota/lib)
