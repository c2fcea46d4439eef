// The operators on tensors: checks, allocation and dtype dispatch. A back end supplies the kernels,
// which see pointers only, and is constructed from a tensor on the device that it is to run on.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <optional>
#include <tuple>
#include <vector>

#include "layer_norm.h"
#include "roi_align.h"

namespace nodulenet {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Shape = std::vector<int64_t>;
using OptionalTensor = std::optional<Tensor>;

// Calls `body` with a value of the tensor's element type.
template <class Body>
void with_element_type(const Tensor& tensor, const Body& body) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float: return body(float{});
    case ScalarType::Double: return body(double{});
    case ScalarType::Half: return body(c10::Half{});
    case ScalarType::BFloat16: return body(c10::BFloat16{});
    default: STD_TORCH_CHECK(false, "expected a float32, float64, float16 or bfloat16 tensor");
  }
}

inline ScalarType wide_type(const Tensor& tensor) {
  return tensor.scalar_type() == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
}

inline Shape shape_of(const Tensor& tensor) { return Shape(tensor.sizes().begin(), tensor.sizes().end()); }

inline Tensor packed(const Tensor& tensor) { return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor); }

inline Tensor converted(const Tensor& tensor, ScalarType type) {
  return tensor.scalar_type() == type ? tensor : torch::stable::to(tensor, type);
}

inline void check_same_device(const Tensor& tensor, const Tensor& other, const char* name) {
  STD_TORCH_CHECK(tensor.device() == other.device(), name, " must be on the same device as the input");
}

// `tensor`, contiguous and in the type that arithmetic on `input` runs in.
inline Tensor widened(const Tensor& tensor, const Tensor& input, const char* name) {
  check_same_device(tensor, input, name);
  with_element_type(tensor, [](auto) {});
  return packed(converted(tensor, wide_type(input)));
}

template <class T>
T* data_of(const Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

template <class T>
T* data_of(const OptionalTensor& tensor) {
  return tensor ? data_of<T>(*tensor) : nullptr;
}

template <class T>
Volume<T> volume_of(const Tensor& tensor) {
  Volume<T> volume{data_of<T>(tensor), {}, {}};
  for (int i = 0; i < 5; ++i) {
    volume.size[i] = tensor.size(i);
    volume.stride[i] = tensor.stride(i);
  }
  return volume;
}

inline Tensor new_volume(const Tensor& like, const Shape& shape, ScalarType type, bool channels_last) {
  using torch::headeronly::MemoryFormat;
  const auto format = channels_last ? MemoryFormat::ChannelsLast3d : MemoryFormat::Contiguous;
  return torch::stable::empty(shape, type, std::nullopt, like.device(), std::nullopt, format);
}

inline Pooling checked_pooling(const Tensor& rois, const Shape& features, const Shape& pooled, double scale,
                               int64_t ratio, bool aligned) {
  STD_TORCH_CHECK(rois.dim() == 2 && rois.size(1) == 7, "rois must have shape [K, 7]");
  STD_TORCH_CHECK(std::isfinite(scale) && scale > 0, "spatial_scale must be positive and finite");
  STD_TORCH_CHECK(ratio <= kMaxSamplingRatio, "sampling_ratio must be at most ", kMaxSamplingRatio);
  for (int i = 2; i < 5; ++i) {
    STD_TORCH_CHECK(pooled[i] > 0 && pooled[i] <= kMaxCoordinate, "output_size must be from 1 to ", kMaxCoordinate);
    STD_TORCH_CHECK(features[i] > 0 && features[i] <= kMaxCoordinate, "the input's D, H and W must be from 1 to ",
                    kMaxCoordinate);
  }
  return {scale, int(greater<int64_t>(ratio, 0)), aligned};
}

// Holds the tensors that a `Rows` points into.
struct NormArguments {
  Tensor input;
  OptionalTensor weight, bias, offset, rstd;
  int64_t width, count;
  Activation activation;

  NormArguments(const Tensor& values, const OptionalTensor& scale, const OptionalTensor& shift, int64_t code)
      : input(packed(values)), activation(Activation(code)) {
    STD_TORCH_CHECK(input.dim() > 0 && input.size(input.dim() - 1) > 0, "the normalised dimension must not be empty");
    STD_TORCH_CHECK(code >= 0 && code < int64_t(Activation::kCount), "unknown activation ", code);
    width = input.size(input.dim() - 1);
    count = input.numel() / width;
    if (scale) weight = vector(*scale, width, "weight");
    if (shift) bias = vector(*shift, width, "bias");
  }

  Tensor vector(const Tensor& tensor, int64_t length, const char* name) const {
    STD_TORCH_CHECK(tensor.dim() == 1 && tensor.size(0) == length, name, " must have shape [", length, "]");
    return widened(tensor, input, name);
  }

  Tensor new_vector(int64_t length) const { return torch::stable::new_empty(input, {length}, wide_type(input)); }

  void check_like_input(const Tensor& tensor, const char* name) const {
    check_same_device(tensor, input, name);
    STD_TORCH_CHECK(shape_of(tensor) == shape_of(input) && tensor.scalar_type() == input.scalar_type(), name,
                    " must have the input's shape and dtype");
  }

  template <class T, class A = Wide<T>>
  Rows<T> rows() const {
    return {data_of<T>(input), data_of<A>(weight), data_of<A>(bias), data_of<A>(offset), data_of<A>(rstd),
            count,             width,              activation};
  }
};

template <class Backend>
struct Operators {
  static Tensor roi_align_forward(Tensor input, Tensor rois, double scale, int64_t d, int64_t h, int64_t w,
                                  int64_t ratio, bool aligned) {
    STD_TORCH_CHECK(input.dim() == 5, "input must have shape [N, C, D, H, W]");
    const Shape shape{rois.numel() / 7, input.size(1), d, h, w};
    const Pooling pooling = checked_pooling(rois, shape_of(input), shape, scale, ratio, aligned);
    const Tensor boxes = widened(rois, input, "rois");
    const Backend backend(input);
    Tensor output = new_volume(input, shape, input.scalar_type(), input.size(1) > 1 && input.stride(1) == 1);
    with_element_type(input, [&](auto element) {
      using T = decltype(element);
      if (output.numel() == 0) return;
      backend.roi_align_forward(volume_of<const T>(input), data_of<Wide<T>>(boxes), volume_of<T>(output), pooling);
    });
    return output;
  }

  static Tensor roi_align_backward(Tensor grad, Tensor rois, double scale, int64_t d, int64_t h, int64_t w, int64_t n,
                                   int64_t channels, int64_t depth, int64_t height, int64_t width, int64_t ratio,
                                   bool aligned, bool deterministic) {
    const Shape shape{n, channels, depth, height, width}, pooled{rois.numel() / 7, channels, d, h, w};
    const Pooling pooling = checked_pooling(rois, shape, pooled, scale, ratio, aligned);
    STD_TORCH_CHECK(shape_of(grad) == pooled, "grad must have shape [K, C, d, h, w]");
    const Tensor boxes = widened(rois, grad, "rois");
    const Backend backend(grad);
    Tensor sums = new_volume(grad, shape, wide_type(grad), true);
    with_element_type(grad, [&](auto element) {
      using T = decltype(element);
      if (sums.numel() == 0) return;
      backend.roi_align_backward(volume_of<const T>(grad), data_of<Wide<T>>(boxes), volume_of<Wide<T>>(sums), pooling,
                                 deterministic);
    });
    return converted(sums, grad.scalar_type());
  }

  static std::tuple<Tensor, Tensor, Tensor> layer_norm_forward(Tensor input, OptionalTensor weight, OptionalTensor bias,
                                                               double eps, int64_t activation, bool training) {
    NormArguments norm(input, weight, bias, activation);
    Tensor output = torch::stable::new_empty(input, input.sizes());
    Tensor offset = norm.new_vector(training ? norm.count : 0), rstd = norm.new_vector(training ? norm.count : 0);
    if (training) norm.offset = offset, norm.rstd = rstd;
    normalise(norm, output, eps);
    return {output, offset, rstd};
  }

  static void layer_norm_into(Tensor output, Tensor input, OptionalTensor weight, OptionalTensor bias, double eps,
                              int64_t activation) {
    const NormArguments norm(input, weight, bias, activation);
    norm.check_like_input(output, "output");
    const auto distance = std::abs(data_of<char>(output) - data_of<char>(norm.input));
    const bool shifted_overlap = distance != 0 && distance < input.numel() * int64_t(input.element_size());
    if (output.is_contiguous() && !shifted_overlap) return normalise(norm, output, eps);
    const Tensor result = torch::stable::new_empty(input, input.sizes());
    normalise(norm, result, eps);
    torch::stable::copy_(output, result);
  }

  // A gradient that is not asked for comes back empty.
  static std::tuple<Tensor, Tensor, Tensor> layer_norm_backward(Tensor grad, Tensor input, OptionalTensor weight,
                                                                OptionalTensor bias, Tensor offset, Tensor rstd,
                                                                int64_t activation, bool for_input,
                                                                bool for_parameters) {
    NormArguments norm(input, weight, bias, activation);
    norm.check_like_input(grad, "grad");
    norm.offset = norm.vector(offset, norm.count, "offset");
    norm.rstd = norm.vector(rstd, norm.count, "rstd");
    const Backend backend(input);
    const Tensor incoming = packed(grad);
    const int64_t length = for_parameters ? norm.width : 0;
    Tensor grad_input = torch::stable::new_empty(input, for_input ? shape_of(input) : Shape{0});
    Tensor grad_weight = norm.new_vector(length), grad_bias = norm.new_vector(length);
    const Tensor partial = norm.new_vector(2 * length * Backend::layer_norm_parts(norm.count));
    with_element_type(input, [&](auto element) {
      using T = decltype(element);
      using A = Wide<T>;
      backend.layer_norm_backward(norm.rows<T>(), data_of<const T>(incoming),
                                  for_input ? data_of<T>(grad_input) : nullptr,
                                  for_parameters ? data_of<A>(grad_weight) : nullptr, data_of<A>(grad_bias),
                                  data_of<A>(partial));
    });
    return {grad_input, grad_weight, grad_bias};
  }

  // The boxes come best first. A mask has a known size, so a GPU need not stop to report a count.
  static Tensor nms(Tensor boxes, double threshold) {
    STD_TORCH_CHECK(boxes.dim() == 2 && boxes.size(1) == 6, "boxes must have shape [K, 6]");
    STD_TORCH_CHECK(threshold >= 0 && threshold <= 1, "iou_threshold must be from 0 to 1");
    const Tensor edges = widened(boxes, boxes, "boxes");
    const int64_t count = boxes.size(0);
    const Backend backend(boxes);
    Tensor keep = torch::stable::new_empty(boxes, {count}, ScalarType::Bool);
    const Tensor words = torch::stable::new_empty(boxes, {Backend::nms_words(count)}, ScalarType::Long);
    with_element_type(edges, [&](auto element) {
      using A = Wide<decltype(element)>;
      if (count == 0) return;
      backend.nms(data_of<const A>(edges), count, A(threshold), data_of<bool>(keep), data_of<uint64_t>(words));
    });
    return keep;
  }

  template <class Library>
  static void register_with(Library& library) {
    library.impl("roi_align_3d_forward", TORCH_BOX(&roi_align_forward));
    library.impl("roi_align_3d_backward", TORCH_BOX(&roi_align_backward));
    library.impl("layer_norm_forward", TORCH_BOX(&layer_norm_forward));
    library.impl("layer_norm_into", TORCH_BOX(&layer_norm_into));
    library.impl("layer_norm_backward", TORCH_BOX(&layer_norm_backward));
    library.impl("nms_3d", TORCH_BOX(&nms));
  }

 private:
  static void normalise(const NormArguments& norm, const Tensor& output, double eps) {
    const Backend backend(output);
    with_element_type(output, [&](auto element) {
      using T = decltype(element);
      if (norm.count > 0) backend.layer_norm_forward(norm.rows<T>(), data_of<T>(output), Wide<T>(eps));
    });
  }
};

}  // namespace nodulenet
