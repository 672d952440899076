# The wheels have the tokenizers and the llama:: kernels only in libraries that also hold bindings for Python and PyTorch.
# Nothing calls those bindings, but the loader wants the libraries that they name, and an address for each symbol that
# it does not bind lazily. This makes empty libraries of those names, with those symbols. A phone's build needs none.

# Sets `result` to the targets, for the libraries that follow it.
function(add_stand_ins result)
  execute_process(COMMAND ${CMAKE_READELF} --wide --dynamic ${ARGN} OUTPUT_VARIABLE needs COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "(libtorch[a-z_]*|libc10|_C\\.[a-z0-9_-]+)\\.so" files "${needs}")
  execute_process(COMMAND ${CMAKE_NM} --dynamic --undefined-only ${ARGN} OUTPUT_VARIABLE wants COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL " U (_?Py|_Z[A-Z]*(2at|3c10|5torch|6caffe2|St21ios_base_library_init))[A-Za-z0-9_]*" symbols "${wants}")
  list(TRANSFORM symbols REPLACE " U " "")
  # As it loads, the kernels' library registers itself with PyTorch through this class. With it empty, that is skipped.
  execute_process(COMMAND ${CMAKE_NM} --dynamic ${ARGN} OUTPUT_VARIABLE all COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "_ZN5torch(6detail16TorchLibraryInit|7LibraryD)[A-Za-z0-9_]*" skipped "${all}")
  list(APPEND symbols ${skipped})
  list(REMOVE_DUPLICATES symbols)
  list(TRANSFORM symbols REPLACE "(.+)" "void \\1(void) {}\n")
  string(JOIN "" definitions ${symbols})

  list(REMOVE_DUPLICATES files)
  foreach(file ${files})
    set(source ${CMAKE_CURRENT_BINARY_DIR}/stand_ins/${file}.c)
    file(CONFIGURE OUTPUT ${source} CONTENT "${definitions}")
    set(definitions "") # the first has them all
    add_library(${file}_stand_in SHARED ${source})
    set_target_properties(${file}_stand_in PROPERTIES OUTPUT_NAME ${file} PREFIX "" SUFFIX "" LIBRARY_OUTPUT_DIRECTORY stand_ins)
    list(APPEND targets ${file}_stand_in)
  endforeach()
  set(${result} ${targets} PARENT_SCOPE)
endfunction()
