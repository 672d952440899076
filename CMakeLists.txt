# Builds libhalfbyte, and halfbyte_runner on top of it. docs/library.md gives the commands.
cmake_minimum_required(VERSION 3.28) # the wheel defines no targets for older ones
project(halfbyte C CXX)
include(GNUInstallDirs)

option(BUILD_SHARED_LIBS "Off for a static library, as iOS apps link" ON)
set(EXECUTORCH_INSTALL "" CACHE PATH "The prefix of an ExecuTorch built from source; empty for the wheel")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_UNITY_BUILD ON) # ExecuTorch's headers are then parsed once
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

file(GLOB sources CONFIGURE_DEPENDS runtime/library/*.cpp)
add_library(halfbyte ${sources})
target_compile_options(halfbyte PRIVATE -Wall -Wextra)
set_target_properties(halfbyte PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
file(GLOB headers runtime/library/include/*)
target_sources(halfbyte PUBLIC FILE_SET HEADERS BASE_DIRS runtime/library/include FILES ${headers})

if(EXECUTORCH_INSTALL)
  include(runtime/library/cmake/from_source.cmake)
elseif(ANDROID OR IOS)
  message(FATAL_ERROR "The wheels are for Linux. Set EXECUTORCH_INSTALL to an ExecuTorch built for the phone.")
else()
  include(runtime/library/cmake/wheel.cmake)
endif()

if(ANDROID OR NOT CMAKE_CROSSCOMPILING)
  find_package(JNI QUIET OPTIONAL_COMPONENTS JVM) # only its headers
endif()
if(JNI_FOUND)
  target_sources(halfbyte PRIVATE runtime/library/kotlin/jni.cpp)
  target_link_libraries(halfbyte PRIVATE JNI::JNI)
endif()

install(TARGETS halfbyte EXPORT halfbyte-config FILE_SET HEADERS)
install(FILES runtime/library/kotlin/Chat.kt DESTINATION ${CMAKE_INSTALL_DATADIR}/halfbyte)
if(BUILD_SHARED_LIBS)
  install(EXPORT halfbyte-config NAMESPACE halfbyte:: DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/halfbyte)
  add_executable(halfbyte_runner runtime/runner/main.cpp runtime/runner/options.cpp)
  target_compile_options(halfbyte_runner PRIVATE -Wall -Wextra)
  target_link_libraries(halfbyte_runner PRIVATE halfbyte)
  set_target_properties(halfbyte_runner PROPERTIES INSTALL_RPATH $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
  install(TARGETS halfbyte_runner)
endif()
