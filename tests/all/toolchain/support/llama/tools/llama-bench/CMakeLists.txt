configure_file(llama-bench.in ${CMAKE_BINARY_DIR}/bin/llama-bench @ONLY FILE_PERMISSIONS OWNER_READ OWNER_EXECUTE)
add_custom_target(llama-bench)
