# Builds the C++ runner. docs/phones.md gives the commands.
cmake_minimum_required(VERSION 3.28) # the wheel defines no targets for older ones
project(halfbyte CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

file(GLOB sources CONFIGURE_DEPENDS runtime/runner/*.cpp)
add_executable(halfbyte_runner ${sources})
target_compile_features(halfbyte_runner PRIVATE cxx_std_17)
target_compile_options(halfbyte_runner PRIVATE -Wall -Wextra)
set_target_properties(halfbyte_runner PROPERTIES UNITY_BUILD ON) # ExecuTorch's headers are then parsed once

set(EXECUTORCH_INSTALL "" CACHE PATH "The prefix of an ExecuTorch built from source; empty for the wheel")
if(EXECUTORCH_INSTALL)
  include(runtime/runner/install.cmake)
elseif(CMAKE_CROSSCOMPILING)
  message(FATAL_ERROR "The wheel is for this machine. Set EXECUTORCH_INSTALL to an ExecuTorch built for the phone.")
else()
  include(runtime/runner/wheel.cmake)
endif()
