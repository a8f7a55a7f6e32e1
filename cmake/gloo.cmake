# Gloo carries tensors between ranks on CPUs. Its wrapper is a module that is opened only when there
# are several, so nothing else links Gloo or a C++ library.
include(GNUInstallDirs)
set(module_folder ${CMAKE_INSTALL_LIBDIR}/rorqual)
file(RELATIVE_PATH modules_from_program
  ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/rorqual)
set_property(SOURCE src/ranks/sums.c APPEND PROPERTY
  COMPILE_DEFINITIONS RQ_MODULE_FOLDER="${modules_from_program}")
target_link_libraries(rorqual_static PUBLIC ${CMAKE_DL_LIBS})

if(NOT RORQUAL_GLOO OR CMAKE_CROSSCOMPILING)
  return()
endif()
find_path(GLOO_INCLUDE_DIR gloo/transport/tcp/device.h)
find_library(GLOO_LIBRARY gloo)
if(NOT GLOO_INCLUDE_DIR OR NOT GLOO_LIBRARY)
  return()
endif()

enable_language(CXX)
add_library(rorqual_gloo MODULE src/ranks/gloo.cc)
target_include_directories(rorqual_gloo PRIVATE include src)
target_include_directories(rorqual_gloo SYSTEM PRIVATE ${GLOO_INCLUDE_DIR})
target_compile_definitions(rorqual_gloo PRIVATE RQ_VERSION="${PROJECT_VERSION}")
target_compile_options(rorqual_gloo PRIVATE -Wall -Wextra $<$<BOOL:${RORQUAL_WERROR}>:-Werror>)
target_link_libraries(rorqual_gloo PRIVATE ${GLOO_LIBRARY} Threads::Threads)
set_target_properties(rorqual_gloo PROPERTIES
  PREFIX "" OUTPUT_NAME rorqual-gloo CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
add_dependencies(rorqual rorqual_gloo)
install(TARGETS rorqual_gloo DESTINATION ${module_folder})
