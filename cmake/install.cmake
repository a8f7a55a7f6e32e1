# What `cmake --install` lays out, and the packages made of it. The tree can be moved as a whole:
# the program and rorqual.pc find the rest relative to themselves.
include(GNUInstallDirs)

install(TARGETS rorqual rorqual_static rorqual_shared)
install(FILES include/rorqual.h TYPE INCLUDE)
install(DIRECTORY models DESTINATION ${CMAKE_INSTALL_DATADIR}/rorqual)
install(FILES README.md CHANGELOG.md LICENSE TYPE DOC)
install(DIRECTORY docs examples TYPE DOC)

# The program prints these itself, so a build for another machine goes without.
if(NOT CMAKE_CROSSCOMPILING)
  set(printed ${PROJECT_BINARY_DIR}/printed)
  file(MAKE_DIRECTORY ${printed})
  add_custom_command(TARGET rorqual POST_BUILD
    COMMAND rorqual manual > ${printed}/rorqual.1
    COMMAND rorqual completion bash > ${printed}/rorqual
    COMMAND rorqual completion zsh > ${printed}/_rorqual)
  install(FILES ${printed}/rorqual.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
  install(FILES ${printed}/rorqual DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
  # zsh looks in the first under /usr/local, and Debian's zsh in the second under /usr.
  install(FILES ${printed}/_rorqual DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/site-functions)
  install(FILES ${printed}/_rorqual DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions)
endif()

set(pc_folder ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
file(RELATIVE_PATH pc_include_folder ${pc_folder} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN library_modules " " pc_requires)
set(pc_private_libraries "-lm -pthread")
if(TARGET CUDA::cudart_static)
  string(APPEND pc_private_libraries " -L${CUDAToolkit_LIBRARY_DIR} -lcudart_static -lstdc++ -ldl -lrt")
endif()
configure_file(packaging/rorqual.pc.in rorqual.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/rorqual.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(CPACK_GENERATOR TGZ)
find_program(DPKG_SHLIBDEPS dpkg-shlibdeps)
if(DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_PACKAGE_CONTACT "The Rorqual project")
set(CPACK_PACKAGE_DESCRIPTION
  "A command, an HTTP server and a C library that run DeepSeek-V4 models,\nwith a small demo model.")
set(CPACK_PACKAGE_FILE_NAME rorqual-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON) # which also has ldconfig run
include(CPack)
