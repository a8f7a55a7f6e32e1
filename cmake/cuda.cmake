# The CUDA back end, if there is a compiler for it. The runtime is linked statically and finds the
# driver by itself, so the program still starts on a machine that has none.

# The reason is given now, and again by the program whenever it would have liked a GPU.
macro(go_without_cuda reason)
  set_property(SOURCE src/backend/devices.c APPEND PROPERTY
    COMPILE_DEFINITIONS "RQ_WHY_NO_CUDA=\"${reason}\"")
  message(NOTICE "Building for the CPU alone, because ${reason}.")
  return()
endmacro()

if(NOT RORQUAL_CUDA OR RORQUAL_SANITIZE)
  go_without_cuda("it was turned off when the program was built")
endif()

# A search that failed is made again each time, so that mending the PATH is enough.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(CMAKE_CUDA_COMPILER nvcc
    PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda /opt/cuda PATH_SUFFIXES bin)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)
    go_without_cuda("the build found no nvcc on the PATH or in /usr/local/cuda/bin \
(for a GPU, install the CUDA toolkit and build again)")
  endif()
endif()

# What the user names must be read before enable_language() makes up a default.
set(architectures $ENV{CUDAARCHS})
if(NOT architectures)
  set(architectures ${CMAKE_CUDA_ARCHITECTURES})
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2" CACHE STRING "")
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)

set(cuda_options -std=c++17 -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
if(RORQUAL_WERROR)
  list(APPEND cuda_options --Werror=all-warnings)
endif()

include(cmake/cuda_architectures.cmake)
if(RORQUAL_CUDA_FORM)
  list(APPEND cuda_options -gencode=arch=compute_${RORQUAL_CUDA_FORM},code=sm_90)
  set(architectures OFF)
  set(machine_code 90)
else()
  if(NOT architectures)
    choose_cuda_architectures(architectures)
  endif()
  message(NOTICE "Building for the CPU and for CUDA architectures ${architectures}.")
  list_machine_code(machine_code ${architectures})
endif()
set(CMAKE_CUDA_ARCHITECTURES ${architectures})
set(CMAKE_CUDA_RUNTIME_LIBRARY None) # it is linked below

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS src/backend/cuda/*.cu)
target_sources(rorqual_static PRIVATE ${cuda_sources})
target_compile_options(rorqual_static PUBLIC "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
set_property(SOURCE src/backend/devices.c APPEND PROPERTY COMPILE_DEFINITIONS RQ_WITH_CUDA)
set_property(SOURCE src/backend/cuda/runtime/probe.cu APPEND PROPERTY
  COMPILE_DEFINITIONS "RQ_MACHINE_CODE=\"${machine_code}\"")
target_link_libraries(rorqual_static PUBLIC CUDA::cudart_static stdc++)
# The target is older than the language, so it has not picked the architectures up by itself.
set_target_properties(rorqual_static PROPERTIES
  CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY None)
