// The GPUs of the test runtime, and which of them a process sees.
//
//   TEST_HIP_DEVICES   gfx names, comma-separated; a trailing `i` marks an integrated GPU
//   TEST_HIP_NAME      what the devices' names start with
//   TEST_HIP_SHARED    the bytes of shared memory that they report
#pragma once

#include <hip/hip_runtime_api.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

struct device {
    int index; // in TEST_HIP_DEVICES
    std::string arch;
    bool integrated;

    std::string uuid() const {
        return "GPU-" + std::to_string(index);
    }
};

// Null also if it is empty.
static const char * variable(const char * name) {
    return getenv(name) && *getenv(name) ? getenv(name) : nullptr;
}

static std::vector<std::string> split(const char * list) {
    std::vector<std::string> items;
    std::stringstream stream(list);
    for (std::string item; std::getline(stream, item, ',');) {
        items.push_back(item);
    }
    return items;
}

// A list names devices by position or by UUID. A repeated one counts once, and an unknown one ends it.
static std::vector<device> narrowed(const std::vector<device> & all, const char * list) {
    if (!list) {
        return all;
    }
    std::vector<device> kept;
    for (const std::string & item : split(list)) {
        size_t position = 0;
        while (position < all.size() && item != std::to_string(position) && item != all[position].uuid()) {
            ++position;
        }
        if (position == all.size()) {
            break;
        }
        if (std::none_of(kept.begin(), kept.end(), [&](const device & d) { return d.index == all[position].index; })) {
            kept.push_back(all[position]);
        }
    }
    return kept;
}

// ROCr narrows the machine's GPUs, and HIP narrows what ROCr leaves.
static std::vector<device> visible_devices() {
    std::vector<device> all;
    for (const std::string & name : split(variable("TEST_HIP_DEVICES") ?: "gfx1100")) {
        const bool integrated = name.back() == 'i';
        all.push_back({int(all.size()), name.substr(0, name.size() - integrated), integrated});
    }
    return narrowed(narrowed(all, variable("ROCR_VISIBLE_DEVICES")),
                    variable("HIP_VISIBLE_DEVICES") ?: variable("CUDA_VISIBLE_DEVICES"));
}

static hipDeviceProp_t properties(const device & d) {
    hipDeviceProp_t p = {};
    snprintf(p.name, sizeof(p.name), "%s %s", variable("TEST_HIP_NAME") ?: "Test runtime", d.arch.c_str());
    snprintf(p.gcnArchName, sizeof(p.gcnArchName), "%s", d.arch.c_str());
    p.integrated = d.integrated;
    p.pciBusID = d.index + 1;
    p.totalGlobalMem = size_t(24) << 30;
    p.l2CacheSize = 6 << 20;
    p.multiProcessorCount = 48; // on RDNA, pairs of CUs
    p.sharedMemPerBlock = atoi(variable("TEST_HIP_SHARED") ?: "65536");
    p.warpSize = d.arch[3] == '1' ? 32 : 64;
    return p;
}

// HIP unpacks a library that is loaded after start-up for every visible device, and gives up at one that has no code
// in it. `bundle` is clang's: a magic string, a count, then for each entry an offset, a size and a name.
static bool has_code_for_all_visible(const char * bundle) {
    std::vector<std::string> archs;
    const char * entry = bundle + 32;
    for (uint64_t left = *(const uint64_t *)(bundle + 24); left > 0; --left) {
        const std::string name(entry + 24, *(const uint64_t *)(entry + 16));
        archs.push_back(name.substr(name.rfind('-') + 1));
        entry += 24 + name.size();
    }
    const std::vector<device> visible = visible_devices();
    return std::all_of(visible.begin(), visible.end(),
                       [&](const device & d) { return std::count(archs.begin(), archs.end(), d.arch); });
}
