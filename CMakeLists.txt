cmake_minimum_required(VERSION 3.22)
project(rorqual VERSION 0.1.0 LANGUAGES C)

option(RORQUAL_CUDA "Build the CUDA back end if nvcc is found" ON)
option(RORQUAL_TESTS "Build the tests" ON)
set(RORQUAL_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 17)
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE)
# Contraction into fused multiply-adds would make the last bits depend on the compiler.
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Werror;-ffp-contract=off>")
if(RORQUAL_SANITIZE)
  add_compile_options(-g -fsanitize=${RORQUAL_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${RORQUAL_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBRARY_DEPS REQUIRED IMPORTED_TARGET json-c libpcre2-8)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS
  src/base/*.c src/format/*.c src/backend/*.c src/model/*.c src/text/*.c src/engine/*.c
  src/convert/*.c)
add_library(rorqual_static STATIC ${library_sources})
target_include_directories(rorqual_static PUBLIC include src)
target_link_libraries(rorqual_static PUBLIC PkgConfig::LIBRARY_DEPS Threads::Threads m)

file(GLOB program_sources CONFIGURE_DEPENDS src/cli/*.c src/server/*.c)
if(program_sources)
  add_executable(rorqual ${program_sources})
  target_link_libraries(rorqual PRIVATE rorqual_static)
endif()

if(RORQUAL_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
