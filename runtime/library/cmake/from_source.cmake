# Links the library against an ExecuTorch that was built from source and installed, with whichever parts it has.
list(APPEND CMAKE_PREFIX_PATH ${EXECUTORCH_INSTALL})
list(APPEND CMAKE_FIND_ROOT_PATH ${EXECUTORCH_INSTALL}) # the NDK's toolchain file searches nowhere else
find_package(executorch CONFIG REQUIRED)
if(NOT TARGET extension_llm_runner) # it brings the tokenizers, and their JSON library
  message(FATAL_ERROR "This ExecuTorch has no tokenizers. Build it with -DEXECUTORCH_BUILD_EXTENSION_LLM_RUNNER=ON.")
endif()
target_include_directories(halfbyte SYSTEM PRIVATE ${EXECUTORCH_INCLUDE_DIRS})
target_link_libraries(halfbyte PRIVATE executorch extension_module extension_tensor extension_llm_runner $<$<BOOL:${ANDROID}>:log>)

# Both of these register the core operators, and ExecuTorch aborts at a second registration.
if(TARGET optimized_native_cpu_ops_lib)
  target_link_libraries(halfbyte PRIVATE optimized_native_cpu_ops_lib)
else()
  target_link_libraries(halfbyte PRIVATE portable_ops_lib)
endif()
foreach(part quantized_ops_lib xnnpack_backend qnn_executorch_backend tokenizers::tokenizers)
  target_link_libraries(halfbyte PRIVATE $<TARGET_NAME_IF_EXISTS:${part}>)
endforeach()

if(TARGET custom_ops) # the llama:: kernels register themselves, so nothing refers to them
  target_link_libraries(halfbyte PRIVATE custom_ops)
  set_property(TARGET halfbyte PROPERTY LINK_LIBRARY_OVERRIDE_custom_ops WHOLE_ARCHIVE)
endif()
if(TARGET qnn_executorch_backend) # a shared library; runtime.deploy pushes those that it finds beside the runner
  target_compile_definitions(halfbyte PRIVATE HALFBYTE_QNN)
  add_custom_command(
    TARGET halfbyte POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:qnn_executorch_backend> $<TARGET_FILE_DIR:halfbyte>
  )
  install(FILES $<TARGET_FILE:qnn_executorch_backend> TYPE LIB)
endif()
