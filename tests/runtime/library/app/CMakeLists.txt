# An app's build, against the installed library.
cmake_minimum_required(VERSION 3.28)
project(app C)
find_package(halfbyte CONFIG REQUIRED)
find_package(Threads REQUIRED)
add_executable(app app.c)
target_compile_options(app PRIVATE -std=c11 -Wall -Wextra -Werror)
target_link_libraries(app halfbyte::halfbyte Threads::Threads)
