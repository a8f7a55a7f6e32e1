# Each tests/<area>/test_<name>.c is one cmocka program, linked with all of tests/support.
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC rorqual_server PkgConfig::CMOCKA)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS test_*.c)
if(TARGET CUDA::cudart_static) # those in C++ test the CUDA back end's host side
  file(GLOB_RECURSE cuda_tests CONFIGURE_DEPENDS test_*.cu)
  list(APPEND test_sources ${cuda_tests})
endif()
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()
file(GLOB operation_tests CONFIGURE_DEPENDS backend/operations/*.c)
target_sources(test_operations PRIVATE ${operation_tests})
add_dependencies(test_ranks rorqual) # which its workers run
# The longest start first, so that no core idles at the end.
set_tests_properties(test_goldens test_operations test_speculation PROPERTIES COST 100)

# Each fuzz/fuzz_<name>.c defines LLVMFuzzerTestOneInput, and fuzz/<name>/ holds its kept inputs.
# Without RORQUAL_FUZZ it becomes a test that replays them.
file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz/fuzz_*.c)
foreach(source ${fuzz_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  if(RORQUAL_FUZZ)
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  else()
    string(REPLACE fuzz_ tests/fuzz/ inputs ${name})
    target_sources(${name} PRIVATE fuzz/replay.c)
    add_test(NAME ${name} COMMAND ${name} ${inputs} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  endif()
endforeach()

# The kernel harness also runs the AMX kernels on emulated tile registers.
if(TARGET kernels_amx)
  add_kernels(test_kernels emulated_amx amx avx512 ${avx512_flags}
    -include ${CMAKE_CURRENT_SOURCE_DIR}/cpu/emulated_tiles.h)
endif()

# A Vulkan loader that pretends, for `make test-vulkan`.
if(TARGET vulkan_backend)
  add_library(pretending_loader MODULE e2e/vulkan/pretending_loader.c)
  target_include_directories(pretending_loader SYSTEM PRIVATE ${vulkan_headers})
  target_link_libraries(pretending_loader PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(pretending_loader PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY pretending OUTPUT_NAME vulkan SUFFIX .so.1)
endif()
