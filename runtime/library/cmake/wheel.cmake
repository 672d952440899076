# Links the library against the executorch and pytorch-tokenizers wheels, on Linux. They are those of the Python that
# Python_EXECUTABLE names, or else unpacked in HALFBYTE_WHEELS, which may be for another processor.
set(HALFBYTE_WHEELS "" CACHE PATH "A folder into which the two wheels were unpacked")
set(wheels ${HALFBYTE_WHEELS})
if(NOT wheels)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  set(wheels ${Python_SITEARCH})
endif()
find_package(executorch CONFIG REQUIRED PATHS ${wheels}/executorch/share/cmake NO_DEFAULT_PATH)
find_path(JSON_HEADERS nlohmann/json.hpp)
if(NOT JSON_HEADERS)
  message(FATAL_ERROR "nlohmann/json.hpp was not found. Install it, as with: apt install nlohmann-json3-dev")
endif()

file(GLOB tokenizers ${wheels}/pytorch_tokenizers/pytorch_tokenizers_cpp*.so)
set(llama_kernels ${wheels}/executorch/extension/llm/custom_ops/libcustom_ops_aot_lib.so)
include(${CMAKE_CURRENT_LIST_DIR}/stand_ins.cmake)
add_stand_ins(stand_ins ${tokenizers} ${llama_kernels})

# The tokenizers' headers include two that the wheel lacks, and need one name from them.
set(shims ${CMAKE_CURRENT_BINARY_DIR}/shims)
file(CONFIGURE OUTPUT ${shims}/re2/re2.h CONTENT "")
file(CONFIGURE OUTPUT ${shims}/sentencepiece_processor.h CONTENT "namespace sentencepiece { class SentencePieceProcessor; }")
file(CREATE_LINK ${JSON_HEADERS}/nlohmann ${shims}/nlohmann SYMBOLIC) # a cross compiler must see no other host header
target_include_directories(halfbyte SYSTEM PRIVATE ${shims} ${wheels}/pytorch_tokenizers/include)

target_link_options(halfbyte PRIVATE LINKER:--no-as-needed)
target_link_options(halfbyte INTERFACE LINKER:--allow-shlib-undefined) # the stand-ins have no function that is never called
target_link_options(halfbyte PRIVATE ${tokenizers}) # by its path, since it has no soname
target_link_libraries(halfbyte PRIVATE ${stand_ins} ${llama_kernels})
foreach(part runtime backend_qnn backend_xnnpack kernels_optimized kernels_quantized)
  target_link_libraries(halfbyte PRIVATE $<TARGET_NAME_IF_EXISTS:executorch::${part}>)
endforeach()
if(TARGET executorch::backend_qnn)
  target_compile_definitions(halfbyte PRIVATE HALFBYTE_QNN)
  target_link_libraries(halfbyte PRIVATE ${CMAKE_DL_LIBS})
endif()
cmake_path(GET llama_kernels PARENT_PATH kernels_folder)
set_property(TARGET halfbyte PROPERTY INSTALL_RPATH $ORIGIN/halfbyte ${kernels_folder})
install(TARGETS ${stand_ins} EXPORT halfbyte-config DESTINATION ${CMAKE_INSTALL_LIBDIR}/halfbyte)
