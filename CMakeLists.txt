cmake_minimum_required(VERSION 3.18)
project(gpuquota LANGUAGES NONE)

# Where git wrote the links as plain files, the wheel would build and hold no code.
if(NOT IS_DIRECTORY "${PROJECT_SOURCE_DIR}/src/gpuquota/quota")
  message(FATAL_ERROR "src/gpuquota/quota must be a symbolic link to a folder. "
                      "Clone again with: git clone -c core.symlinks=true")
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
include(cmake/compiler.cmake)
include(cmake/headers.cmake)

set(CMAKE_C_STANDARD 11)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra)
# Not by default: each new compiler has new warnings, and none may stop a user's install.
option(GPUQUOTA_WERROR "Treat warnings as errors, for development" OFF)
if(GPUQUOTA_WERROR)
  add_compile_options(-Werror)
endif()
include_directories(SYSTEM "${GPUQUOTA_CUDA_INCLUDE}")

include(cmake/glibc_baseline.cmake)
add_subdirectory(clients/shim)
# Only from here on, since the shim's audit module must link nothing.
link_libraries(old_glibc)
add_subdirectory(simulator)
add_subdirectory(clients/dlpack)
