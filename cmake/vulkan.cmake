# The Vulkan back end, if there are headers for it and a compiler for its shaders. The loader is
# opened at run time, so nothing is linked.
get_target_property(other_sources rorqual_static SOURCES)
set(vulkan_sources ${other_sources})
list(FILTER other_sources EXCLUDE REGEX "src/backend/vulkan/")
list(FILTER vulkan_sources INCLUDE REGEX "src/backend/vulkan/")
set_property(TARGET rorqual_static PROPERTY SOURCES ${other_sources})

# The reason is given now, and again by the program if it is asked for that device.
macro(go_without_vulkan reason)
  set_property(SOURCE src/backend/devices.c APPEND PROPERTY
    COMPILE_DEFINITIONS "RQ_WHY_NO_VULKAN=\"${reason}\"")
  message(NOTICE "Building without Vulkan, because ${reason}.")
  return()
endmacro()

if(NOT RORQUAL_VULKAN)
  go_without_vulkan("it was turned off when the program was built")
endif()
find_program(glslc_program glslc HINTS ENV VULKAN_SDK PATH_SUFFIXES bin NO_CACHE)
if(NOT glslc_program)
  go_without_vulkan("the build found no glslc (Debian's glslc, Homebrew's shaderc)")
endif()
find_path(vulkan_headers vulkan/vulkan_core.h HINTS ENV VULKAN_SDK PATH_SUFFIXES include NO_CACHE)
if(vulkan_headers)
  file(STRINGS ${vulkan_headers}/vulkan/vulkan_core.h recent_enough
    REGEX "define VK_KHR_portability_enumeration")
endif()
if(NOT recent_enough)
  go_without_vulkan("the build found no Vulkan headers of 1.3.208 or later \
(Debian's libvulkan-dev, Homebrew's vulkan-headers)")
endif()

# Each shader becomes a list of SPIR-V words, which one C file includes. They are compiled for 1.2,
# whose SPIR-V keeps a subgroup at the size that the device states.
set(shader_folder ${PROJECT_SOURCE_DIR}/src/backend/vulkan/shaders)
set(compile_shader ${glslc_program} --target-env=vulkan1.2 -mfmt=num -I${shader_folder}
  $<$<BOOL:${RORQUAL_WERROR}>:-Werror>)
file(GLOB_RECURSE shaders CONFIGURE_DEPENDS ${shader_folder}/*.comp)
file(GLOB shader_includes CONFIGURE_DEPENDS ${shader_folder}/*.h ${shader_folder}/lib/*.glsl)

# The shaders for the matrix units need the compiler and the headers of late 2023.
file(STRINGS ${vulkan_headers}/vulkan/vulkan_core.h cooperative
  REGEX "define VK_KHR_cooperative_matrix")
set(probe ${PROJECT_BINARY_DIR}/shaders/probe.glsl)
file(CONFIGURE OUTPUT ${probe}
  CONTENT "#version 460\n#extension GL_KHR_cooperative_matrix : require\nvoid main() {}\n")
execute_process(COMMAND ${glslc_program} -fshader-stage=comp -o - ${probe}
  RESULT_VARIABLE too_old OUTPUT_QUIET ERROR_QUIET)
if(too_old OR NOT cooperative)
  set(cooperative OFF)
  message(NOTICE "Building Vulkan without cooperative matrices, which need a newer glslc and \
headers. VULKAN_SDK may name a folder that has them.")
endif()

set(embedded "#include \"backend/vulkan/runtime/pipelines.h\"\n")
foreach(shader ${shaders})
  get_filename_component(name ${shader} NAME_WE)
  if(NOT cooperative AND shader MATCHES "shaders/cooperative/")
    string(APPEND embedded "\nconst rq_vk_shader rq_vk_${name}_shader = {0};\n")
    continue()
  endif()
  set(words ${PROJECT_BINARY_DIR}/shaders/${name}.inc)
  add_custom_command(OUTPUT ${words} COMMAND ${compile_shader} ${shader} -o ${words}
    DEPENDS ${shader} ${shader_includes} COMMENT "Compiling ${name}.comp"
    VERBATIM COMMAND_EXPAND_LISTS)
  list(APPEND vulkan_sources ${words})
  string(APPEND embedded "\nstatic const uint32_t ${name}_words[] = {\n#include \"${name}.inc\"\n};\n"
    "const rq_vk_shader rq_vk_${name}_shader = {${name}_words, sizeof ${name}_words};\n")
endforeach()
file(CONFIGURE OUTPUT shaders/embedded.c CONTENT "${embedded}")

# A target of its own, so that other headers or a change to a shader rebuild nothing else.
add_library(vulkan_backend OBJECT ${vulkan_sources} ${PROJECT_BINARY_DIR}/shaders/embedded.c)
target_include_directories(vulkan_backend PRIVATE include src)
target_include_directories(vulkan_backend SYSTEM PRIVATE ${vulkan_headers})
if(cooperative)
  target_compile_definitions(vulkan_backend PRIVATE RQ_VK_COOPERATIVE)
endif()
target_sources(rorqual_static PRIVATE $<TARGET_OBJECTS:vulkan_backend>)
target_link_libraries(rorqual_static PUBLIC ${CMAKE_DL_LIBS})
set_property(SOURCE src/backend/devices.c APPEND PROPERTY COMPILE_DEFINITIONS RQ_WITH_VULKAN)
