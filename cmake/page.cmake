# The page at /: its own files and two libraries, which become arrays of bytes in the server.
file(GLOB page_files CONFIGURE_DEPENDS
  src/server/page/*.html src/server/page/*.css src/server/page/*.js src/server/page/*.svg)

# Sets `variable` to the library's file, unless the user has. They are the same for any processor, so
# a cross build takes the host's. One that is missing is served as an empty file.
function(add_page_library variable name folder package)
  find_file(${variable} ${name} PATHS /usr/share/javascript/${folder} NO_CMAKE_FIND_ROOT_PATH
    DOC "${name}, for the page")
  set(file ${${variable}})
  if(NOT file)
    message(WARNING "${name} was not found, so the page will show plainer text. "
      "Install Debian's ${package}, or set ${variable} to the file.")
    set(file ${PROJECT_BINARY_DIR}/missing/${name})
    file(CONFIGURE OUTPUT ${file} CONTENT "")
  endif()
  set(page_files ${page_files} ${file} PARENT_SCOPE)
  # The program holds a copy of the library, so the licence goes with it.
  install(FILES /usr/share/doc/${package}/copyright TYPE DOC RENAME LICENSE.${folder} OPTIONAL)
endfunction()

include(GNUInstallDirs)
add_page_library(RORQUAL_MARKED marked.min.js marked libjs-marked)
add_page_library(RORQUAL_HIGHLIGHT highlight.min.js highlight.js libjs-highlight.js)

add_custom_command(OUTPUT page_files.c
  COMMAND ${CMAKE_COMMAND} "-DFILES=${page_files}" -DOUTPUT=page_files.c
    -P ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  DEPENDS ${page_files} ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  COMMENT "Embedding the page" VERBATIM)
target_sources(rorqual_server PRIVATE ${PROJECT_BINARY_DIR}/page_files.c)
