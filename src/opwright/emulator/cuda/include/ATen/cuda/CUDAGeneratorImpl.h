// How a launcher takes a seed and an offset for Philox from torch's generator.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Generator.h>
#include <ATen/cuda/PhiloxCudaState.h>
#include <opwright/aten.h>

namespace at {

// None is ever made. Any generator is cast to this, to reach these functions.
struct CUDAGeneratorImpl : c10::GeneratorImpl {
  static c10::DeviceType device_type() { return opwright_on_cpu ? kCPU : kCUDA; }

  std::pair<uint64_t, uint64_t> philox_engine_inputs(uint64_t increment) {
    if (device().is_cpu()) {  // which has no offset, so we draw one
      auto& own = static_cast<CPUGeneratorImpl&>(static_cast<GeneratorImpl&>(*this));
      return {current_seed(), own.random64() >> 4 << 2};
    }
    const uint64_t offset = get_offset();
    set_offset(offset + (increment + 3) / 4 * 4);
    return {current_seed(), offset};
  }

  PhiloxCudaState philox_cuda_state(uint64_t increment) {
    return std::make_from_tuple<PhiloxCudaState>(philox_engine_inputs(increment));
  }
};

namespace cuda::detail {
inline const Generator& getDefaultCUDAGenerator(DeviceIndex index = -1) {
  return globalContext().defaultGenerator(opwright_on_cpu ? Device(kCPU) : Device(kCUDA, index));
}
}  // namespace cuda::detail

}  // namespace at
