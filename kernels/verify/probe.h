// What a knob's probe may call. The driver defines the two C functions.
#pragma once

#include "ggml.h"

#include <cctype>
#include <cstdint>
#include <initializer_list>
#include <string>

extern "C" void mt_note_call(const char * call);
extern "C" void * mt_original_of(void * function);

// The build's own function of the same name, which the probe stands in for.
template <typename Function>
static Function * mt_original(Function * function) {
    return (Function *)mt_original_of((void *)function);
}

// A feature's value, as a rule would have it in C++.
template <typename Number>
static std::string mt_text(const Number number) {
    return std::to_string(int64_t(number));
}

[[maybe_unused]] static std::string mt_text(const bool holds) {
    return holds ? "true" : "false";
}

[[maybe_unused]] static std::string mt_text(const ggml_type type) {
    std::string enumerator = std::string("GGML_TYPE_") + ggml_type_name(type);
    for (char & letter : enumerator) {
        letter = toupper(letter);
    }
    return enumerator;
}

[[maybe_unused]] static void mt_probe(std::string knob, const std::initializer_list<std::string> features) {
    for (const std::string & feature : features) {
        knob += " " + feature;
    }
    mt_note_call(knob.c_str());
}
