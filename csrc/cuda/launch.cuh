// Launching kernels, and the pieces that they share.
#pragma once

#include <cuda_runtime.h>
#include <torch/headeronly/util/Exception.h>

#include "../common/scalars.h"

namespace nodulenet::cuda {

constexpr int kWarp = 32;
constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 16;  // enough to fill any GPU; kernels loop over what is left

inline void check(cudaError_t status) {
  STD_TORCH_CHECK(status == cudaSuccess, "CUDA error: ", cudaGetErrorString(status),
                  ". If the kernels were built for another GPU, reinstall nodulenet with TORCH_CUDA_ARCH_LIST set, "
                  "or set NODULENET_OPS=fallback.");
}

inline unsigned blocks_for(int64_t items, int64_t per_block) { return unsigned(lesser(ceil_div(items, per_block), kMaxBlocks)); }

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, cudaStream_t stream, Arguments... arguments) {
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = block;
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

__device__ __forceinline__ int64_t first_item() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ __forceinline__ int64_t item_step() { return int64_t(gridDim.x) * blockDim.x; }

}  // namespace nodulenet::cuda
