# The CUDA back end, if there is a compiler for it. The runtime is linked statically and finds the
# driver by itself, so the program still starts on a machine that has none.
if(NOT RORQUAL_CUDA OR RORQUAL_SANITIZE)
  return()
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "No nvcc: building for the CPU alone")
  return()
endif()

# sm_80 code runs on Ampere and Ada, and the driver compiles its PTX for cards after Hopper.
set(CMAKE_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "GPU architectures to build for")
set(CMAKE_CUDA_FLAGS_RELEASE "-O2" CACHE STRING "")
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)

set(cuda_options -std=c++17 -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
if(RORQUAL_WERROR)
  list(APPEND cuda_options --Werror=all-warnings)
endif()

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS src/backend/cuda/*.cu)
target_sources(rorqual_static PRIVATE ${cuda_sources})
target_compile_options(rorqual_static PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
target_compile_definitions(rorqual_static PRIVATE RQ_WITH_CUDA)
target_link_libraries(rorqual_static PUBLIC CUDA::cudart_static stdc++)
# The target is older than the language, so it has not picked the architectures up by itself.
set_target_properties(rorqual_static PROPERTIES
  CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_RUNTIME_LIBRARY None)
