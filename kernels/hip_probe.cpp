// Reads a device's properties with the user's own HIP headers: the layout of hipDeviceProp_t differs between releases.
#include <hip/hip_runtime_api.h>

#include <cstdint>
#include <cstdio>

// src/gpu/hip.rs repeats this.
struct mt_hip_device {
    char name[256];
    char arch[256];
    char pci[32];
    uint64_t memory_bytes;
    uint64_t l2_bytes;
    uint32_t compute_units;
    uint32_t shared_per_block;
    uint32_t integrated;
};

extern "C" int32_t mt_hip_probe(const int32_t ordinal, mt_hip_device * device) {
    hipDeviceProp_t p = {};
    const hipError_t status = hipGetDeviceProperties(&p, ordinal);
    snprintf(device->name, sizeof(device->name), "%s", p.name);
    snprintf(device->arch, sizeof(device->arch), "%s", p.gcnArchName);
    snprintf(device->pci, sizeof(device->pci), "%04x:%02x:%02x.0", p.pciDomainID, p.pciBusID, p.pciDeviceID);
    device->memory_bytes = p.totalGlobalMem;
    device->l2_bytes = p.l2CacheSize;
    device->compute_units = p.multiProcessorCount;
    device->shared_per_block = p.sharedMemPerBlock;
    device->integrated = p.integrated;
    return status;
}
