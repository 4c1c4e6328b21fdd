configure_file(test-backend-ops.in ${CMAKE_BINARY_DIR}/bin/test-backend-ops @ONLY FILE_PERMISSIONS OWNER_READ OWNER_EXECUTE)
add_custom_target(test-backend-ops)
