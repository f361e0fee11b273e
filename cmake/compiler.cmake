# Enables C. Where that cannot work, one line says what to do, in place of CMake's page.
include(CheckLanguage)

function(find_compiler found)
  check_language(C)
  set(${found} "${CMAKE_C_COMPILER}" PARENT_SCOPE)
  unset(CMAKE_C_COMPILER CACHE)  # it lacks any further words of CC, as in "ccache gcc"
endfunction()

if(NOT DEFINED CMAKE_C_COMPILER)
  find_compiler(compiler)
  # The build backend's default for CC is the compiler that built Python, which need not be on this machine.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import sysconfig; print(sysconfig.get_config_var('CC'))"
    OUTPUT_VARIABLE pythons_compiler)
  string(FIND "${pythons_compiler}" "$ENV{CC}" position)
  if(NOT compiler AND position EQUAL 0)
    unset(ENV{CC})
    find_compiler(compiler)
    set(ENV{CC} "${compiler}")  # or CMake would search again, and beyond PATH
  endif()
  if(NOT compiler)
    # The first space keeps CMake from wrapping the line.
    message(FATAL_ERROR " gpuquota needs a C compiler to build. Install one (sudo apt install build-essential), "
                        "name one in CC, or install gpuquota from a wheel.")
  endif()
endif()
enable_language(C)
