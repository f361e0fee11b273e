# Sets GPUQUOTA_CUDA_INCLUDE. A toolkit is used only when it is named, so that one which happens
# to be installed cannot hide a missing build requirement.
if(NOT GPUQUOTA_CUDA_INCLUDE)
  set(GPUQUOTA_CUDA_INCLUDE "$ENV{GPUQUOTA_CUDA_INCLUDE}")
endif()
if(NOT GPUQUOTA_CUDA_INCLUDE)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.metadata as m; print(m.distribution('nvidia-nvml-dev').locate_file('nvidia/cu13/include'))"
    OUTPUT_VARIABLE GPUQUOTA_CUDA_INCLUDE OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
foreach(header cuda.h cudaTypedefs.h cuda_runtime_api.h crt/host_defines.h nvml.h)
  if(NOT EXISTS "${GPUQUOTA_CUDA_INCLUDE}/${header}")
    message(FATAL_ERROR "${header} is not in '${GPUQUOTA_CUDA_INCLUDE}'. Let pip install the build "
                        "requirements, or set GPUQUOTA_CUDA_INCLUDE to a CUDA 13 toolkit's include folder.")
  endif()
endforeach()
