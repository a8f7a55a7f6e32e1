# Only the folders under src/backend/cpu are compiled for an instruction set, so the library runs on
# any processor of its architecture. targets.c picks a set at run time.
get_target_property(portable_sources rorqual_static SOURCES)
set(kernel_sources ${portable_sources})
list(FILTER portable_sources EXCLUDE REGEX "src/backend/cpu/.*/")
set_property(TARGET rorqual_static PROPERTY SOURCES ${portable_sources})

# Compiles `folder` into `owner`, with the operations of `vocabulary`/target.h. The remaining
# arguments are the compiler's flags.
function(add_kernels owner name folder vocabulary)
  list(FILTER kernel_sources INCLUDE REGEX "src/backend/cpu/${folder}/")
  add_library(kernels_${name} OBJECT ${kernel_sources})
  target_include_directories(kernels_${name} PRIVATE
    $<TARGET_PROPERTY:rorqual_static,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_definitions(kernels_${name} PRIVATE
    RQ_TARGET=${name} RQ_TARGET_HEADER="backend/cpu/${vocabulary}/target.h")
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  # Checks on each load would make the unrolled loops several times slower to build and to run. The
  # kernel harness catches stray accesses with guard pages instead.
  if(RORQUAL_SANITIZE)
    target_compile_options(kernels_${name} PRIVATE
      -fno-sanitize=address,alignment,null,object-size,pointer-overflow)
  endif()
  # A fuzzer's counters would add minutes to their build, and the fuzz targets test parsers.
  if(RORQUAL_FUZZ)
    target_compile_options(kernels_${name} PRIVATE -fno-sanitize=fuzzer-no-link)
  endif()
  target_sources(${owner} PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mavx512vbmi -mgfni)
  add_kernels(rorqual_static avx2 vector avx2 ${avx2_flags})
  add_kernels(rorqual_static avx_vnni vector avx2 ${avx2_flags} -mavxvnni)
  add_kernels(rorqual_static avx512 vector avx512 ${avx512_flags})
  add_kernels(rorqual_static bf16 bf16 avx512 ${avx512_flags} -mavx512bf16)
  add_kernels(rorqual_static amx amx avx512 ${avx512_flags} -mamx-tile -mamx-int8 -mamx-bf16)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_kernels(rorqual_static neon vector neon -march=armv8.2-a+dotprod)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "arm64") # Apple's, which all have the dot products
  add_kernels(rorqual_static neon vector neon)
endif()
