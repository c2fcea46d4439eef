// LayerNorm on a GPU. Narrow rows share a warp, a short row takes one, and a long row a block. Every sum has
// a fixed order, so the results are deterministic.
#pragma once

#include "../common/layer_norm.h"
#include "launch.cuh"

namespace nodulenet::cuda {

constexpr int kWarpsPerBlock = kThreads / kWarp;
constexpr int kNarrowRowThreads = 8;
constexpr int64_t kLongestNarrowRow = 32;
constexpr int64_t kLongestShortRow = 1024;

// The sum over the `kRowThreads` threads of a row, given to all of them.
template <int kRowThreads, class A>
__device__ __forceinline__ A row_sum(A value) {
  for (int distance = (kRowThreads < kWarp ? kRowThreads : kWarp) / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xFFFFFFFFu, value, distance);
  }
  if constexpr (kRowThreads > kWarp) {
    __shared__ A of_warp[kWarpsPerBlock];
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = 0;
    for (int warp = 0; warp < kWarpsPerBlock; ++warp) value += of_warp[warp];
    __syncthreads();  // The next sum writes to the same memory.
  }
  return value;
}

// Calls body(row, lane). A warp's threads make the same number of turns, so they all reach each sum: where it
// has fewer rows than room, the rest get the last row and a lane past its end, and so touch none of its values.
template <int kRowThreads, class Body>
__device__ __forceinline__ void for_rows(int64_t count, const Body& body) {
  const int in_warp = int(threadIdx.x % kWarp) / kRowThreads;
  for (int64_t row = first_item() / kRowThreads; row - in_warp < count; row += item_step() / kRowThreads) {
    body(row < count ? row : count - 1, row < count ? int(threadIdx.x % kRowThreads) : int(kLongestNarrowRow));
  }
}

template <class T, class A = Wide<T>>
__device__ __forceinline__ A weight_at(const Rows<T>& rows, int64_t i) {
  return rows.weight ? rows.weight[i] : A(1);
}

template <class T, class A>
__device__ __forceinline__ A affine(const Rows<T>& rows, int64_t i, A normal) {
  return normal * weight_at(rows, i) + (rows.bias ? rows.bias[i] : A(0));
}

template <class T, int kRowThreads, class A = Wide<T>>
__global__ void __launch_bounds__(kThreads, 1) normalise_kernel(Rows<T> rows, T* output, A eps) {
  for_rows<kRowThreads>(rows.count, [&](int64_t row, int lane) {
    const T* x = rows.input + row * rows.width;
    // Values are taken relative to the row's first, which keeps the statistics exact at a large mean.
    const A pivot = A(x[0]);
    A sum = 0, squares = 0;
    for (int64_t i = lane; i < rows.width; i += kRowThreads) sum += A(x[i]) - pivot;
    const A offset = row_sum<kRowThreads>(sum) / A(rows.width);
    for (int64_t i = lane; i < rows.width; i += kRowThreads) {
      const A centred = A(x[i]) - pivot - offset;
      squares += centred * centred;
    }
    const A rstd = A(1) / std::sqrt(row_sum<kRowThreads>(squares) / A(rows.width) + eps);
    for (int64_t i = lane; i < rows.width; i += kRowThreads) {
      output[row * rows.width + i] = T(activate(rows.activation, affine(rows, i, (A(x[i]) - pivot - offset) * rstd)));
    }
    if (rows.offset && lane == 0) rows.offset[row] = offset, rows.rstd[row] = rstd;
  });
}

template <class T, class A = Wide<T>>
__device__ __forceinline__ Element<A> element_at(const Rows<T>& rows, const T* grad, int64_t row, int64_t i) {
  const int64_t at = row * rows.width + i;
  const A normal = (A(rows.input[at]) - A(rows.input[at - i]) - rows.offset[row]) * rows.rstd[row];
  return {normal, activate_backward(rows.activation, affine(rows, i, normal), A(grad[at]))};
}

template <class T, int kRowThreads, class A = Wide<T>>
__global__ void __launch_bounds__(kThreads, 1)
    input_gradient_kernel(Rows<T> rows, const T* __restrict__ grad, T* __restrict__ result) {
  for_rows<kRowThreads>(rows.count, [&](int64_t row, int lane) {
    A plain = 0, weighted = 0;
    for (int64_t i = lane; i < rows.width; i += kRowThreads) {
      const Element<A> element = element_at(rows, grad, row, i);
      plain += element.grad * weight_at(rows, i);
      weighted += element.grad * weight_at(rows, i) * element.normal;
    }
    const A level = row_sum<kRowThreads>(plain) / A(rows.width);
    const A slope = row_sum<kRowThreads>(weighted) / A(rows.width);
    for (int64_t i = lane; i < rows.width; i += kRowThreads) {
      const Element<A> element = element_at(rows, grad, row, i);
      result[row * rows.width + i] = T((element.grad * weight_at(rows, i) - level - element.normal * slope) * rows.rstd[row]);
    }
  });
}

// A block sums 32 columns over its share of the rows, into partial[blockIdx.y][weight or bias][column].
template <class T, class A = Wide<T>>
__global__ void __launch_bounds__(kThreads, 1)
    parameter_gradient_kernel(Rows<T> rows, const T* __restrict__ grad, A* __restrict__ partial) {
  __shared__ A sums[2][kWarpsPerBlock][kWarp];
  const int64_t column = int64_t(blockIdx.x) * kWarp + threadIdx.x;
  A weight = 0, bias = 0;
  if (column < rows.width) {
    for (int64_t row = blockIdx.y * kWarpsPerBlock + threadIdx.y; row < rows.count; row += gridDim.y * kWarpsPerBlock) {
      const Element<A> element = element_at(rows, grad, row, column);
      weight += element.grad * element.normal;
      bias += element.grad;
    }
  }
  sums[0][threadIdx.y][threadIdx.x] = weight;
  sums[1][threadIdx.y][threadIdx.x] = bias;
  __syncthreads();
  if (threadIdx.y < 2 && column < rows.width) {
    A total = 0;
    for (int warp = 0; warp < kWarpsPerBlock; ++warp) total += sums[threadIdx.y][warp][threadIdx.x];
    partial[(2 * blockIdx.y + threadIdx.y) * rows.width + column] = total;
  }
}

template <class A>
__global__ void __launch_bounds__(kThreads, 1)
    sum_parts_kernel(const A* __restrict__ partial, int64_t parts, int64_t width, A* grad_weight, A* grad_bias) {
  for (int64_t i = first_item(); i < 2 * width; i += item_step()) {
    A total = 0;
    for (int64_t part = 0; part < parts; ++part) total += partial[2 * width * part + i];
    (i < width ? grad_weight[i] : grad_bias[i - width]) = total;
  }
}

}  // namespace nodulenet::cuda
