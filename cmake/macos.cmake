# A toolchain file: `zig cc` for Apple silicon, with what packaging/macos-sysroot.sh has laid out
# in the build folder. See `make test-macos`.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES STUBS)
set(CMAKE_C_COMPILER ${STUBS}/bin/cc)
set(CMAKE_AR ${STUBS}/bin/ar CACHE FILEPATH "")
set(CMAKE_RANLIB ${STUBS}/bin/ranlib CACHE FILEPATH "")
set(CMAKE_INSTALL_NAME_TOOL true CACHE FILEPATH "") # nothing is installed
set(ENV{VULKAN_SDK} ${STUBS})
set(ENV{PKG_CONFIG_LIBDIR} ${STUBS}/lib)
