# Links the runner against an ExecuTorch that was built from source and installed, with whichever parts it has.
list(APPEND CMAKE_PREFIX_PATH ${EXECUTORCH_INSTALL})
list(APPEND CMAKE_FIND_ROOT_PATH ${EXECUTORCH_INSTALL}) # the NDK's toolchain file searches nowhere else
find_package(executorch CONFIG REQUIRED)
target_include_directories(halfbyte_runner SYSTEM PRIVATE ${EXECUTORCH_INCLUDE_DIRS})
target_link_libraries(halfbyte_runner PRIVATE executorch extension_module extension_tensor $<$<BOOL:${ANDROID}>:log>)

# Both of these register the core operators, and ExecuTorch aborts at a second registration.
if(TARGET optimized_native_cpu_ops_lib)
  target_link_libraries(halfbyte_runner PRIVATE optimized_native_cpu_ops_lib)
else()
  target_link_libraries(halfbyte_runner PRIVATE portable_ops_lib)
endif()
foreach(part quantized_ops_lib xnnpack_backend qnn_executorch_backend)
  target_link_libraries(halfbyte_runner PRIVATE $<TARGET_NAME_IF_EXISTS:${part}>)
endforeach()

if(TARGET custom_ops) # the llama:: kernels register themselves, so nothing refers to them
  target_link_libraries(halfbyte_runner PRIVATE custom_ops)
  set_property(TARGET halfbyte_runner PROPERTY LINK_LIBRARY_OVERRIDE_custom_ops WHOLE_ARCHIVE)
endif()
if(TARGET extension_llm_runner)
  target_link_libraries(halfbyte_runner PRIVATE extension_llm_runner)
  target_compile_definitions(halfbyte_runner PRIVATE HALFBYTE_TEXT)
endif()
if(TARGET qnn_executorch_backend) # a shared library; runtime.deploy pushes those that it finds beside the runner
  add_custom_command(
    TARGET halfbyte_runner POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:qnn_executorch_backend> $<TARGET_FILE_DIR:halfbyte_runner>
  )
endif()
