// Greedy NMS on a GPU: every pair's overlap as a bit, then one block walks the bits in order. Nothing
// goes to the host.
#pragma once

#include "../common/nms.h"
#include "launch.cuh"

namespace nodulenet::cuda {

constexpr int kBits = 64;

// Bit j of pairs[i][word] says that box i overlaps the later box 64 * word + j. Earlier words are not written.
template <class A>
__global__ void __launch_bounds__(kBits, 1)
    overlap_kernel(const A* __restrict__ boxes, int64_t count, A threshold, uint64_t* __restrict__ pairs) {
  if (blockIdx.x < blockIdx.y) return;
  __shared__ Box<A> others[kBits];
  const int64_t first = int64_t(blockIdx.x) * kBits, own = int64_t(blockIdx.y) * kBits + threadIdx.x;
  if (first + threadIdx.x < count) others[threadIdx.x] = load_box(boxes + 6 * (first + threadIdx.x));
  __syncthreads();
  if (own >= count) return;
  const Box<A> box = load_box(boxes + 6 * own);
  uint64_t bits = 0;
  for (int j = 0; j < kBits && first + j < count; ++j) {
    if (first + j > own && overlaps(box, others[j], threshold)) bits |= uint64_t(1) << j;
  }
  pairs[own * gridDim.x + blockIdx.x] = bits;
}

// `removed` starts as zeros, with a bit for each box.
static __global__ void __launch_bounds__(kThreads, 1)
    select_kernel(const uint64_t* __restrict__ pairs, int64_t count, uint64_t* removed, bool* __restrict__ keep) {
  __shared__ uint64_t within[kBits];
  const int64_t words = ceil_div(count, kBits);
  for (int64_t word = 0; word < words; ++word) {
    const int64_t first = word * kBits;
    const int length = int(lesser<int64_t>(kBits, count - first)), thread = int(threadIdx.x);
    if (thread < length) within[thread] = pairs[(first + thread) * words + word];
    __syncthreads();
    uint64_t gone = removed[word];  // Every thread settles these 64 boxes, which saves a broadcast.
    for (int j = 0; j < length; ++j) gone |= gone >> j & 1 ? 0 : within[j];
    if (thread < length) keep[first + thread] = !(gone >> thread & 1);
    for (int64_t later = word + 1 + thread; later < words; later += kThreads) {
      uint64_t bits = removed[later];
      for (int j = 0; j < length; ++j) bits |= gone >> j & 1 ? 0 : pairs[(first + j) * words + later];
      removed[later] = bits;
    }
    __syncthreads();  // `within` is about to be overwritten.
  }
}

}  // namespace nodulenet::cuda
