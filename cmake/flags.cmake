# Compiler settings that every target shares.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 17)
set(CMAKE_C_FLAGS_RELEASE "-O2") # assertions stay on
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE)

# Contraction into fused multiply-adds would make the last bits depend on the compiler.
set(c_options -Wall -Wextra -ffp-contract=off)
if(RORQUAL_WERROR)
  list(APPEND c_options -Werror)
endif()

if(RORQUAL_FUZZ)
  if(NOT CMAKE_C_COMPILER_ID STREQUAL "Clang")
    message(FATAL_ERROR "RORQUAL_FUZZ needs clang: add -DCMAKE_C_COMPILER=clang")
  endif()
  if(NOT RORQUAL_SANITIZE)
    set(RORQUAL_SANITIZE address,undefined)
  endif()
  list(APPEND c_options -fsanitize=fuzzer-no-link)
endif()

if(RORQUAL_SANITIZE)
  list(APPEND c_options -g1 -fsanitize=${RORQUAL_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${RORQUAL_SANITIZE})
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_options}>")
