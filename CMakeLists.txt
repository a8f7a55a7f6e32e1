cmake_minimum_required(VERSION 3.22)
project(rorqual VERSION 0.1.0 DESCRIPTION "DeepSeek-V4 inference on one GPU or CPU" LANGUAGES C)

option(RORQUAL_CUDA "Build the CUDA back end if nvcc is found" ON)
option(RORQUAL_ALL_CARDS "Build for every supported GPU, not only for those in this machine" OFF)
set(RORQUAL_CUDA_FORM "" CACHE STRING "80 or 90: the kernels of other cards, as code for Hopper")
option(RORQUAL_VULKAN "Build the Vulkan back end if glslc and the headers are found" ON)
option(RORQUAL_LIBEDIT "Line editing in `chat`, if libedit is found" ON)
option(RORQUAL_LIBCURL "Downloads, if libcurl is found" ON)
option(RORQUAL_GLOO "Several ranks on CPUs, if Gloo is found" ON)
option(RORQUAL_TESTS "Build the tests" ON)
option(RORQUAL_FUZZ "Link the fuzz targets with libFuzzer (needs clang)" OFF)
option(RORQUAL_WERROR "Treat compiler warnings as errors" OFF)
set(RORQUAL_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

include(cmake/flags.cmake)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
set(library_modules json-c libpcre2-8 libutf8proc libxxhash) # pkg-config's names; rorqual.pc repeats them
pkg_check_modules(LIBRARY_DEPS REQUIRED IMPORTED_TARGET ${library_modules})

# The library is compiled once, as rorqual_static. The back ends' files add to that target.
file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS
  src/base/*.c src/format/*.c src/backend/*.c src/model/*.c src/text/*.c src/engine/*.c
  src/ranks/*.c src/convert/*.c src/synth/*.c src/measure/*.c)
if(APPLE)
  list(FILTER library_sources EXCLUDE REGEX "src/base/linux/")
else()
  list(FILTER library_sources EXCLUDE REGEX "src/base/macos/")
endif()
add_library(rorqual_static STATIC ${library_sources})
target_include_directories(rorqual_static PUBLIC include src)
target_compile_definitions(rorqual_static PUBLIC RQ_VERSION="${PROJECT_VERSION}")
target_link_libraries(rorqual_static PUBLIC PkgConfig::LIBRARY_DEPS Threads::Threads m)
include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
include(cmake/vulkan.cmake)

# It exports what rorqual.h marks RQ_API. Hidden visibility is not enough for that: it misses the C++
# library's templates, and functions cloned for several instruction sets.
file(STRINGS include/rorqual.h exports REGEX "^RQ_API ")
list(TRANSFORM exports REPLACE "^[^(]*[ *](rq_[a-z0-9_]+)\\(.*" "\\1")
if(APPLE)
  list(JOIN exports "\n_" exports)
  file(CONFIGURE OUTPUT exports.map CONTENT "_${exports}\n")
  set(exports_option "LINKER:-exported_symbols_list,${PROJECT_BINARY_DIR}/exports.map")
else()
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: ${exports}; local: *; };\n")
  set(exports_option "LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/rorqual.h)
add_library(rorqual_shared SHARED $<TARGET_OBJECTS:rorqual_static>)
target_link_libraries(rorqual_shared PRIVATE rorqual_static)
target_link_options(rorqual_shared PRIVATE ${exports_option})
set_target_properties(rorqual_shared PROPERTIES
  LINKER_LANGUAGE C VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
set_target_properties(rorqual_static rorqual_shared PROPERTIES OUTPUT_NAME rorqual)

# The server is the program's alone, and a library only so that tests can link it.
pkg_check_modules(MICROHTTPD REQUIRED IMPORTED_TARGET libmicrohttpd)
file(GLOB_RECURSE server_sources CONFIGURE_DEPENDS src/server/*.c)
add_library(rorqual_server STATIC ${server_sources})
target_link_libraries(rorqual_server PUBLIC rorqual_static PkgConfig::MICROHTTPD)
include(cmake/page.cmake)

file(GLOB program_sources CONFIGURE_DEPENDS src/cli/*.c)
add_executable(rorqual ${program_sources})
target_link_libraries(rorqual PRIVATE rorqual_server)

# With RORQUAL_<MODULE> on and the module present, links it and defines RQ_WITH_<MODULE>.
function(link_if_wanted target module) # further arguments are modules that it needs too
  string(TOUPPER ${module} name)
  if(RORQUAL_${name})
    pkg_check_modules(${name} IMPORTED_TARGET ${module} ${ARGN})
  endif()
  if(RORQUAL_${name} AND ${name}_FOUND)
    target_link_libraries(${target} PRIVATE PkgConfig::${name})
    target_compile_definitions(${target} PRIVATE RQ_WITH_${name})
  endif()
endfunction()
link_if_wanted(rorqual libedit)
link_if_wanted(rorqual libcurl nettle)
if(RORQUAL_LIBCURL AND LIBCURL_FOUND)
  file(GLOB hub_sources CONFIGURE_DEPENDS src/hub/*.c)
  target_sources(rorqual PRIVATE ${hub_sources})
endif()

include(cmake/gloo.cmake)
include(cmake/install.cmake)

if(RORQUAL_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
