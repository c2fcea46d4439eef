// Operators that only speed things up on a CPU. A GPU runs PyTorch's own instead.
#pragma once

#include "../common/operators.h"
#include "convolution.h"
#include "convolution_gradient.h"
#include "int8_convolution.h"
#include "sampling.h"

namespace nodulenet::cpu {

inline void check_float32(std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    STD_TORCH_CHECK(tensor.is_cpu() && tensor.scalar_type() == ScalarType::Float, "expected float32 on the CPU");
  }
}

inline void check_channels(int64_t inputs, int64_t outputs) {
  for (const int64_t channels : {inputs, outputs}) {
    STD_TORCH_CHECK(channels > 0 && channels % winograd::kChannelStep == 0, "channels must be multiples of 8");
  }
}

// Channels-last, with no gaps along x.
inline Tensor with_packed_lines(const Tensor& volume) {
  if ((volume.size(1) == 1 || volume.stride(1) == 1) && volume.stride(4) == volume.size(1)) return volume;
  Tensor channels_last = new_volume(volume, shape_of(volume), volume.scalar_type(), true);
  return torch::stable::copy_(channels_last, volume);
}

inline Tensor conv_3x3x3(Tensor input, Tensor weight, Tensor bias, bool relu) {
  STD_TORCH_CHECK(input.dim() == 5 && bias.dim() == 1, "input must have shape [N, C, D, H, W], and bias [C out]");
  check_float32({input, weight, bias});
  Shape shape = shape_of(input);
  const Shape filter_shape{3, 3, 3, shape[1], bias.size(0)};
  STD_TORCH_CHECK(shape_of(weight) == filter_shape, "weight must have shape [3, 3, 3, C, C out]");
  check_channels(shape[1], bias.size(0));
  input = with_packed_lines(input);
  shape[1] = bias.size(0);
  const Tensor output = new_volume(input, shape, ScalarType::Float, true);
  if (output.numel() == 0) return output;
  const Tensor filter = packed(weight), shift = packed(bias);
  winograd::convolve(volume_of<const float>(input), data_of<float>(filter), data_of<float>(shift), relu,
                     volume_of<float>(output));
  return output;
}

inline Tensor conv_3x3x3_weight_gradient(Tensor input, Tensor grad) {
  STD_TORCH_CHECK(input.dim() == 5 && grad.dim() == 5, "input and grad must have shape [N, C, D, H, W]");
  check_float32({input, grad});
  Shape shape = shape_of(input);
  shape[1] = grad.size(1);
  STD_TORCH_CHECK(shape_of(grad) == shape, "grad must have the input's N, D, H and W");
  check_channels(input.size(1), grad.size(1));
  input = with_packed_lines(input), grad = with_packed_lines(grad);
  const Tensor output = torch::stable::new_empty(input, {3, 3, 3, input.size(1), grad.size(1)});
  winograd::weight_gradient(volume_of<const float>(input), volume_of<const float>(grad), data_of<float>(output));
  return output;
}

inline Tensor conv_int8(Tensor input, Tensor weight, Tensor scale, Tensor bias, OptionalTensor shortcut, int64_t stride,
                        int64_t zero) {
  STD_TORCH_CHECK(input.is_cpu() && input.dim() == 5 && input.scalar_type() == ScalarType::Byte,
                  "input must be uint8 [N, C, D, H, W]");
  STD_TORCH_CHECK(weight.is_cpu() && weight.dim() == 5 && weight.scalar_type() == ScalarType::Char, "weight must be int8");
  Shape shape = shape_of(input);
  const int64_t side = weight.size(0), width = weight.size(3);
  STD_TORCH_CHECK(weight.size(1) == side && weight.size(2) * int8::kGroup == side * shape[1] &&
                      weight.size(4) == int8::kGroup && weight.numel() > 0 && width % int8::kChannelStep == 0,
                  "weight must have shape [S, S, S * C / 4, C out, 4], where C out is a multiple of 16");
  STD_TORCH_CHECK(stride > 0 && stride <= side && (side - stride) % 2 == 0, "stride must be S less an even number");
  STD_TORCH_CHECK(zero >= 0 && zero <= UINT8_MAX, "zero must be a byte");
  STD_TORCH_CHECK(!shortcut || (stride == 1 && width == shape[1]), "a shortcut needs an output of the input's shape");
  for (const Tensor& each : {scale, bias, shortcut.value_or(scale)}) {
    check_float32({each});
    STD_TORCH_CHECK(shape_of(each) == Shape{width}, "scale, bias and shortcut must have shape [C out]");
  }
  input = with_packed_lines(input);
  shape[1] = width;
  for (int axis = 2; axis < 5; ++axis) {
    STD_TORCH_CHECK(shape[axis] % stride == 0, "the input's D, H and W must be multiples of the stride");
    shape[axis] /= stride;
  }
  const Tensor output = new_volume(input, shape, ScalarType::Byte, true);
  if (output.numel() == 0) return output;
  weight = packed(weight), scale = packed(scale), bias = packed(bias);
  if (shortcut) shortcut = packed(*shortcut);
  int8::convolve({volume_of<const uint8_t>(input), volume_of<uint8_t>(output), data_of<int8_t>(weight),
                  data_of<float>(scale), data_of<float>(bias), data_of<float>(shortcut), int(side), int(stride),
                  uint8_t(zero)});
  return output;
}

inline Tensor sample_grids(Tensor volume, Tensor z, Tensor y, Tensor x) {
  STD_TORCH_CHECK(volume.is_cpu() && volume.dim() == 3 && volume.numel() > 0, "volume must have shape [D, H, W]");
  STD_TORCH_CHECK(z.dim() == 2 && y.dim() == 2 && x.dim() == 2 && z.size(0) == y.size(0) && z.size(0) == x.size(0),
                  "positions must have shapes [K, d], [K, h] and [K, w]");
  check_float32({z, y, x});
  const Tensor output = torch::stable::new_empty(z, {z.size(0), z.size(1), y.size(1), x.size(1)});
  if (output.numel() == 0) return output;
  const auto along = [&](int axis, const Tensor& positions) {
    return locate(data_of<float>(packed(positions)), positions.numel(), volume.size(axis), volume.stride(axis));
  };
  const auto sample = [&](const auto* voxels) {
    sample_linear(voxels, along(0, z), along(1, y), along(2, x), z.size(0), data_of<float>(output));
  };
  if (volume.scalar_type() == ScalarType::Short) {
    sample(data_of<int16_t>(volume));
  } else {
    check_float32({volume});
    sample(data_of<float>(volume));
  }
  return output;
}

}  // namespace nodulenet::cpu
