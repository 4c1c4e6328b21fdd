# Included after llama.cpp's project(), so that its own CMake files build the driver too.

include(${CMAKE_CURRENT_LIST_DIR}/slowest-first.cmake)

# With the old tag, a program's own folder comes before LD_LIBRARY_PATH, where another llama.cpp may be.
add_link_options(LINKER:--disable-new-dtags)

add_executable(mmq-tune-driver ${CMAKE_CURRENT_LIST_DIR}/driver.cpp)
target_link_libraries(mmq-tune-driver PRIVATE llama ${CMAKE_DL_LIBS})
target_compile_features(mmq-tune-driver PRIVATE cxx_std_17)
# A probe calls back into the driver.
set_target_properties(mmq-tune-driver PROPERTIES ENABLE_EXPORTS ON RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
