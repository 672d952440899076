# Links the runner against the ExecuTorch wheel of the Python that Python_EXECUTABLE names.
find_package(Python REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Embed)
set(wheel ${Python_SITEARCH}/executorch)
find_package(executorch CONFIG REQUIRED PATHS ${wheel}/share/cmake NO_DEFAULT_PATH)

# The wheel has the llama:: kernels and the tokenizers only in libraries that refer to Python's symbols.
# libpython satisfies the loader; no interpreter is started.
option(HALFBYTE_LLM "Link the wheel's llama:: kernels and tokenizers" ON)
file(GLOB tokenizers ${wheel}/extension/llm/runner/_llm_runner*.so)
file(GLOB kernels ${wheel}/extension/llm/custom_ops/libcustom_ops_aot_lib.so)
if(HALFBYTE_LLM AND tokenizers AND kernels AND Python_LIBRARIES MATCHES "\\.so")
  # torch comes first, as it does in Python, so that attention uses the same BLAS. Another would round otherwise,
  # and dynamic 8-bit activations turn that into other tokens.
  target_link_options(halfbyte_runner PRIVATE LINKER:--no-as-needed ${Python_SITEARCH}/torch/lib/libtorch_cpu.so)
  set_property(TARGET halfbyte_runner APPEND PROPERTY BUILD_RPATH ${Python_SITEARCH}/torch/lib)
  target_link_libraries(halfbyte_runner PRIVATE ${tokenizers} ${kernels} Python::Python)
  target_include_directories(halfbyte_runner SYSTEM PRIVATE ${Python_SITEARCH}/pytorch_tokenizers/include)
  target_compile_definitions(halfbyte_runner PRIVATE HALFBYTE_TEXT)
else()
  message(STATUS "Building without text and the llama:: kernels, which need HALFBYTE_LLM and a shared libpython")
endif()

foreach(part runtime backend_qnn backend_xnnpack kernels_optimized kernels_quantized)
  target_link_libraries(halfbyte_runner PRIVATE $<TARGET_NAME_IF_EXISTS:executorch::${part}>)
endforeach()
