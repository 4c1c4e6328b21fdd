configure_file(llama-perplexity.in ${CMAKE_BINARY_DIR}/bin/llama-perplexity @ONLY FILE_PERMISSIONS OWNER_READ OWNER_EXECUTE)
add_custom_target(llama-perplexity)
