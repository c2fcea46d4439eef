// Launches the CUDA kernels on a tensor's device, on PyTorch's current stream.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "../common/operators.h"
#include "layer_norm.cuh"
#include "nms.cuh"
#include "roi_align.cuh"

namespace nodulenet::cuda {

class Backend {
 public:
  explicit Backend(const Tensor& tensor) : guard_(tensor.get_device_index()) {
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(tensor.get_device_index(), &stream));
    stream_ = static_cast<cudaStream_t>(stream);
  }

  static int64_t layer_norm_parts(int64_t rows) { return lesser<int64_t>(ceil_div(rows, 8 * kWarpsPerBlock), 512); }
  static int64_t nms_words(int64_t count) { return (count + 1) * ceil_div(count, kBits); }

  template <class T, class A>
  void roi_align_forward(Volume<const T> input, const A* rois, Volume<T> output, Pooling pooling) const {
    over(element_count(output), pool_kernel<T, A>, input, rois, output, pooling);
  }

  template <class T, class A>
  void roi_align_backward(Volume<const T> grad, const A* rois, Volume<A> sums, Pooling pooling, bool deterministic) const {
    if (deterministic) return over(element_count(sums), gather_kernel<T, A>, grad, rois, sums, pooling);
    check(cudaMemsetAsync(sums.data, 0, element_count(sums) * sizeof(A), stream_));
    over(element_count(grad), scatter_kernel<T, A>, grad, rois, sums, pooling);
  }

  template <class T>
  void layer_norm_forward(Rows<T> rows, T* output, Wide<T> eps) const {
    over_rows(rows, normalise_kernel<T, kNarrowRowThreads>, normalise_kernel<T, kWarp>, normalise_kernel<T, kThreads>,
              output, eps);
  }

  template <class T, class A>
  void layer_norm_backward(Rows<T> rows, const T* grad, T* grad_input, A* grad_weight, A* grad_bias, A* partial) const {
    if (grad_input) {
      over_rows(rows, input_gradient_kernel<T, kNarrowRowThreads>, input_gradient_kernel<T, kWarp>,
                input_gradient_kernel<T, kThreads>, grad, grad_input);
    }
    if (!grad_weight) return;
    const int64_t parts = layer_norm_parts(rows.count);
    const dim3 grid(unsigned(ceil_div(rows.width, kWarp)), unsigned(parts)), block(kWarp, kWarpsPerBlock);
    if (parts > 0) launch(parameter_gradient_kernel<T>, grid, block, stream_, rows, grad, partial);
    over(2 * rows.width, sum_parts_kernel<A>, static_cast<const A*>(partial), parts, rows.width, grad_weight, grad_bias);
  }

  template <class A>
  void nms(const A* boxes, int64_t count, A threshold, bool* keep, uint64_t* scratch) const {
    const int64_t words = ceil_div(count, kBits);
    uint64_t* pairs = scratch + words;
    check(cudaMemsetAsync(scratch, 0, words * sizeof(uint64_t), stream_));
    launch(overlap_kernel<A>, dim3(unsigned(words), unsigned(words)), kBits, stream_, boxes, count, threshold, pairs);
    launch(select_kernel, 1, kThreads, stream_, static_cast<const uint64_t*>(pairs), count, scratch, keep);
  }

 private:
  template <class Kernel, class... Arguments>
  void over(int64_t threads, Kernel kernel, Arguments... arguments) const {
    if (threads > 0) launch(kernel, blocks_for(threads, kThreads), kThreads, stream_, arguments...);
  }

  template <class T, class Kernel, class... Arguments>
  void over_rows(Rows<T> rows, Kernel narrow, Kernel by_warp, Kernel by_block, Arguments... arguments) const {
    if (rows.width <= kLongestNarrowRow) return over(rows.count * kNarrowRowThreads, narrow, rows, arguments...);
    const bool is_short = rows.width <= kLongestShortRow;
    over(rows.count * (is_short ? kWarp : kThreads), is_short ? by_warp : by_block, rows, arguments...);
  }

  torch::stable::accelerator::DeviceGuard guard_;
  cudaStream_t stream_;
};

}  // namespace nodulenet::cuda
