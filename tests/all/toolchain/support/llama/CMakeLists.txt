# Stands in for llama.cpp's CMake files: `llama` is a prebuilt CPU build, behind a shim that knows its side.
cmake_minimum_required(VERSION 3.14)
project("llama.cpp" CXX)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(PREBUILT $ENV{MMQ_TUNE_TOOLCHAINS}/llama-cpu)

file(READ stock.cuh STOCK)
file(READ ggml/src/ggml-cuda/mmq-config-rdna3.cuh TABLE)
string(COMPARE NOTEQUAL "${STOCK}" "${TABLE}" PATCHED)

add_library(llama SHARED shim.cpp)
set_target_properties(llama PROPERTIES OUTPUT_NAME shim)
target_compile_definitions(llama PRIVATE PATCHED=${PATCHED})
target_include_directories(llama PUBLIC ${PREBUILT}/include)
target_link_libraries(llama PUBLIC ${PREBUILT}/lib/libllama.so ${PREBUILT}/lib/libggml-base.so)
target_link_options(llama PUBLIC -Wl,--no-as-needed,--allow-shlib-undefined)

if (LLAMA_BUILD_TOOLS)
    add_subdirectory(tools/llama-bench)
    add_subdirectory(tools/perplexity)
endif()
if (LLAMA_BUILD_TESTS)
    add_subdirectory(tests)
endif()
