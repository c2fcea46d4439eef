// Operators that only speed up inference on a CPU. They have no gradient, and a GPU runs PyTorch's own instead.
#pragma once

#include "../common/operators.h"
#include "convolution.h"
#include "sampling.h"

namespace nodulenet::cpu {

inline void check_float32(std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    STD_TORCH_CHECK(tensor.is_cpu() && tensor.scalar_type() == ScalarType::Float, "expected float32 on the CPU");
  }
}

inline Tensor conv_3x3x3(Tensor input, Tensor weight, Tensor bias, bool relu) {
  STD_TORCH_CHECK(input.dim() == 5 && bias.dim() == 1, "input must have shape [N, C, D, H, W], and bias [C out]");
  check_float32({input, weight, bias});
  Shape shape = shape_of(input);
  const Shape filter_shape{3, 3, 3, shape[1], bias.size(0)};
  STD_TORCH_CHECK(shape_of(weight) == filter_shape, "weight must have shape [3, 3, 3, C, C out]");
  for (const int64_t channels : {shape[1], bias.size(0)}) {
    STD_TORCH_CHECK(channels > 0 && channels % winograd::kChannelStep == 0, "channels must be multiples of 8");
  }
  if (input.stride(1) != 1) {
    Tensor channels_last = new_volume(input, shape, ScalarType::Float, true);
    input = torch::stable::copy_(channels_last, input);
  }
  shape[1] = bias.size(0);
  const Tensor output = new_volume(input, shape, ScalarType::Float, true);
  if (output.numel() == 0) return output;
  const Tensor filter = packed(weight), shift = packed(bias);
  winograd::convolve(volume_of<const float>(input), data_of<float>(filter), data_of<float>(shift), relu,
                     volume_of<float>(output));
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
