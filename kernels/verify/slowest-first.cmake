# Ninja starts the compilers in the order of a target's sources, and a slow one that starts late leaves the other cores
# idle. So the GPU's sources are put in the order of the times in Ninja's log of the builds before.

function(mmq_tune_put_slowest_first target)
    set(log "${CMAKE_BINARY_DIR}/.ninja_log")
    if (NOT TARGET ${target} OR NOT EXISTS "${log}")
        return()
    endif()

    # A step has its start and end in milliseconds, a file time, and its output.
    file(STRINGS "${log}" steps REGEX "/${target}\\.dir/")
    foreach(step IN LISTS steps)
        if (step MATCHES "^([0-9]+)\t([0-9]+)\t[0-9]+\t.*/([^/]+)\\.o\t")
            math(EXPR time_of_${CMAKE_MATCH_3} "${CMAKE_MATCH_2} - ${CMAKE_MATCH_1}")
        endif()
    endforeach()

    get_target_property(sources ${target} SOURCES)
    set(timed)
    foreach(source IN LISTS sources)
        get_filename_component(name "${source}" NAME)
        # One that a patch adds has no time yet. It counts as slow, since to start early costs nothing.
        if (NOT DEFINED time_of_${name})
            set(time_of_${name} 999999999)
        endif()
        list(APPEND timed "${time_of_${name}} ${source}")
    endforeach()
    list(SORT timed COMPARE NATURAL ORDER DESCENDING)
    list(TRANSFORM timed REPLACE "^[0-9]+ (.*)" "\\1")
    set_property(TARGET ${target} PROPERTY SOURCES ${timed})
endfunction()

# The targets exist only once llama.cpp's files have been read.
if (CMAKE_VERSION VERSION_GREATER_EQUAL 3.19)
    cmake_language(DEFER CALL mmq_tune_put_slowest_first ggml-cuda)
    cmake_language(DEFER CALL mmq_tune_put_slowest_first ggml-hip)
endif()
