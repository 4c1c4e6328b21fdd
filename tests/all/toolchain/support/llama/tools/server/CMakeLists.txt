add_library(clock SHARED clock.cpp)
target_compile_definitions(clock PRIVATE PATCHED=${PATCHED} HOST_PATCHED=${HOST_PATCHED} OPTION="${TEST_OPTION}")
target_include_directories(clock PRIVATE ${PREBUILT}/include)

foreach(program llama-server llama-cli)
    add_executable(${program} server.cpp)
    target_compile_definitions(${program} PRIVATE REAL="${PREBUILT}/bin/${program}")
    target_link_libraries(${program} PRIVATE clock -Wl,--allow-shlib-undefined)
    set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
endforeach()

configure_file(llama-fit-params.in ${CMAKE_BINARY_DIR}/bin/llama-fit-params @ONLY FILE_PERMISSIONS OWNER_READ OWNER_EXECUTE)
add_custom_target(llama-fit-params)
