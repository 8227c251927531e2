# A CMake toolchain file that builds for macOS with Clang and probelink on any host. Set SDKROOT to the SDK path.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_VERSION 22)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_OSX_SYSROOT "$ENV{SDKROOT}" CACHE PATH "")
set(CMAKE_OSX_DEPLOYMENT_TARGET 13.0 CACHE STRING "")

set(CMAKE_C_COMPILER clang)
set(CMAKE_CXX_COMPILER clang++)
set(CMAKE_C_COMPILER_TARGET ${CMAKE_SYSTEM_PROCESSOR}-apple-macos)
set(CMAKE_CXX_COMPILER_TARGET ${CMAKE_SYSTEM_PROCESSOR}-apple-macos)
find_program(CMAKE_INSTALL_NAME_TOOL llvm-install-name-tool)

foreach(target_type EXE SHARED MODULE)
  set(CMAKE_${target_type}_LINKER_FLAGS_INIT "-fuse-ld=lld --ld-path=ld64.probelink")
endforeach()
