# The kernel harness alone, for a cross compiler that has no library but libc: `make test-neon`.
cmake_minimum_required(VERSION 3.22)
project(rorqual_kernels LANGUAGES C)

get_filename_component(root ${CMAKE_CURRENT_SOURCE_DIR}/../../.. ABSOLUTE)
set(RORQUAL_WERROR ON)
include(${root}/cmake/flags.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${root}/src/backend/cpu/*.c)
foreach(name base/error base/host base/pool convert/random format/codebooks format/tensor)
  list(APPEND sources ${root}/src/${name}.c)
endforeach()
add_library(rorqual_static STATIC ${sources})
target_include_directories(rorqual_static PUBLIC ${root}/include ${root}/src)
include(${root}/cmake/cpu.cmake)

add_executable(test_kernels ../test_kernels.c ${root}/tests/support/guarded.c)
target_include_directories(test_kernels PRIVATE ${root}/tests)
target_link_libraries(test_kernels PRIVATE rorqual_static m -pthread -static)
