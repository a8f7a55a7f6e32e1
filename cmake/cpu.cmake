# src/backend/cpu/vector is compiled once for each instruction set, and nothing else gets those
# flags, so the library runs on any processor of its architecture. kernels.c picks at run time.
get_target_property(portable_sources rorqual_static SOURCES)
set(vector_sources ${portable_sources})
list(FILTER vector_sources INCLUDE REGEX "src/backend/cpu/vector/")
list(FILTER portable_sources EXCLUDE REGEX "src/backend/cpu/vector/")
set_property(TARGET rorqual_static PROPERTY SOURCES ${portable_sources})

# The remaining arguments are the compiler's flags.
function(add_instruction_set name folder)
  add_library(kernels_${name} OBJECT ${vector_sources})
  target_include_directories(kernels_${name} PRIVATE include src)
  target_compile_definitions(kernels_${name} PRIVATE
    RQ_TARGET=${name} RQ_TARGET_HEADER="backend/cpu/${folder}/target.h")
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_sources(rorqual_static PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 avx2 ${avx2_flags})
  add_instruction_set(avx_vnni avx2 ${avx2_flags} -mavxvnni)
  add_instruction_set(avx512 avx512 ${avx2_flags}
    -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mavx512vbmi -mgfni)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_instruction_set(neon neon -march=armv8.2-a+dotprod)
endif()
