// Stands in for the CUDA runtime, so that the kernels' own source runs on the CPU.
//
// Blocks run one after another, and a block's threads are fibers. The scheduler always resumes the
// first thread in its order that can run, so some threads get as far ahead of the others as the
// barriers allow. SHIM_ORDER is "forward", "reverse" or "shuffled".
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

using cudaStream_t = struct ShimStream*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace shim {

constexpr size_t kStackBytes = 32 * 1024;

struct Barrier {
  unsigned arrived = 0, generation = 0;
};

struct Fiber {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(kStackBytes);
  const Barrier* waits_at;
  unsigned generation;
  bool done;
  double offered;

  bool can_run() const { return !done && (!waits_at || waits_at->generation != generation); }
};

inline std::vector<Fiber> fibers(1024);
inline Barrier block_barrier, warp_barriers[32];
inline ucontext_t scheduler;
inline unsigned current;
inline bool released;
inline std::function<void()> kernel;

inline void wait(Barrier& barrier, unsigned threads) {
  Fiber& fiber = fibers[current];
  fiber.waits_at = &barrier;
  fiber.generation = barrier.generation;
  if (++barrier.arrived == threads) barrier = {0, barrier.generation + 1}, released = true;
  swapcontext(&fiber.context, &scheduler);
}

inline void run_thread() {
  kernel();
  fibers[current].done = true;
}

inline std::vector<unsigned> ordered(unsigned count) {
  static const std::string order = std::getenv("SHIM_ORDER") ? std::getenv("SHIM_ORDER") : "forward";
  static std::mt19937 random(0);
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == "reverse") std::reverse(indices.begin(), indices.end());
  if (order == "shuffled") std::shuffle(indices.begin(), indices.end(), random);
  return indices;
}

inline void run_block() {
  const std::vector<unsigned> order = ordered(blockDim.x * blockDim.y);
  for (const unsigned thread : order) {
    Fiber& fiber = fibers[thread];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.data(), 0, kStackBytes};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, run_thread, 0);
    fiber.waits_at = nullptr;
    fiber.done = false;
  }
  for (size_t turn = 0; turn < order.size();) {
    current = order[turn++];
    if (!fibers[current].can_run()) continue;
    threadIdx = dim3(current % blockDim.x, current / blockDim.x, 0);
    released = false;
    swapcontext(&scheduler, &fibers[current].context);
    if (released) turn = 0;
  }
  if (std::any_of(order.begin(), order.end(), [](unsigned thread) { return !fibers[thread].done; })) {
    std::fputs("shim: some threads wait at a barrier or shuffle that others never reach\n", stderr);
    std::abort();
  }
}

}  // namespace shim

inline void __syncthreads() { shim::wait(shim::block_barrier, blockDim.x * blockDim.y); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  const unsigned self = shim::current;
  shim::fibers[self].offered = value;
  shim::wait(shim::warp_barriers[self / 32], 32);
  value = T(shim::fibers[self ^ distance].offered);
  shim::wait(shim::warp_barriers[self / 32], 32);
  return value;
}

template <class T>
T atomicAdd(T* target, T value) {
  const T old = *target;
  *target = old + value;
  return old;
}

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

inline cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t) {
  std::memset(target, value, bytes);
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments... arguments) {
  gridDim = config->gridDim;
  blockDim = config->blockDim;
  const unsigned threads = blockDim.x * blockDim.y;
  if (gridDim.x == 0 || gridDim.y == 0 || gridDim.y > 65535 || threads == 0 || threads > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  shim::kernel = [&] { kernel(arguments...); };
  for (const unsigned block : shim::ordered(gridDim.x * gridDim.y)) {
    blockIdx = dim3(block % gridDim.x, block / gridDim.x, 0);
    shim::run_block();
  }
  return cudaSuccess;
}
