// A cubic convolution of bytes, and the shortcut and ReLU after it. Volumes are channels-last.
// For each z and y, a kernel's taps along x are then one run of bytes, which AVX-512 VNNI takes four at a time.
#pragma once

#include <cmath>
#include <vector>

#include "../common/roi_align.h"
#include "simd.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace nodulenet::cpu::int8 {

constexpr int kGroup = 4;         // bytes whose products go to one sum at once
constexpr int kChannelStep = 16;  // sums in a vector
constexpr int kRowsPerTask = 16;
constexpr int kOutputs = 12;      // along x, that are summed together: twice as many sums fill the registers

struct Convolution {
  Volume<const uint8_t> input;
  Volume<uint8_t> output;
  const int8_t* weight;  // [side][side][side * input channels / kGroup][output channels][kGroup]
  const float* scale;    // of each output channel's sum
  const float* bias;
  const float* shortcut;  // the scale of the input's own channel; or null
  int side, stride;
  uint8_t zero;  // what lies beyond the border

  int padding() const { return (side - stride) / 2; }
  int64_t row_count() const { return output.size[0] * output.size[2] * output.size[3]; }

  // Of an input row with its padding, which is long enough for whole blocks of outputs.
  int64_t row_bytes() const { return (ceil_div(output.size[4], kOutputs) * kOutputs * stride + side) * input.size[1]; }

  // Among the gathered `rows`, the input at the outputs' own places.
  const uint8_t* central(const uint8_t* rows) const {
    return rows + side * side / 2 * row_bytes() + padding() * input.size[1];
  }

  // Copies the input rows of one output row to `rows[side][side][row_bytes]`, whose ends already hold zeros.
  void gather(int64_t n, int64_t z, int64_t y, uint8_t* rows) const {
    const int64_t bytes = input.size[4] * input.size[1];
    for (int tap = 0; tap < side * side; ++tap) {
      const int64_t from_z = z * stride - padding() + tap / side;
      const int64_t from_y = y * stride - padding() + tap % side;
      const bool is_inside = from_z >= 0 && from_y >= 0 && from_z < input.size[2] && from_y < input.size[3];
      uint8_t* row = rows + tap * row_bytes() + padding() * input.size[1];
      if (is_inside) std::memcpy(row, input.at(n, from_z, from_y, 0), bytes);
      else std::memset(row, zero, bytes);
    }
  }
};

NODULENET_BEGIN_KERNELS

// The outputs from `x` on, in kChannelStep channels from `channel` on. Any processor can, though slower than in floats.
inline void convolve_block_plainly(const Convolution& c, const uint8_t* rows, int64_t x, int64_t channel,
                                   uint8_t* target) {
  using Sums = Vector<int32_t>;
  constexpr int kHalf = kLanes<int32_t>;
  const int64_t depth = c.input.size[1], width = c.output.size[1];
  const int64_t step = c.stride * depth, run = c.side * depth, row_bytes = c.row_bytes();
  for (int64_t own = channel; own < channel + kChannelStep; own += kHalf) {
    Sums sums[kOutputs] = {};
    const int8_t* weight = c.weight + own * kGroup;
    for (int tap = 0; tap < c.side * c.side; ++tap) {
      const uint8_t* first = rows + tap * row_bytes + x * step;
      for (int64_t byte = 0; byte < run; ++byte) {
        const auto groups = load<Vector<uint32_t>>(weight + byte / kGroup * kGroup * width);
        const Sums weights = (Sums)(groups << int(24 - byte % kGroup * 8)) >> 24;
#pragma GCC unroll 12
        for (int i = 0; i < kOutputs; ++i) sums[i] += weights * int32_t(first[byte + i * step]);
      }
      weight += run * width;
    }
    for (int64_t i = 0; i < lesser<int64_t>(kOutputs, c.output.size[4] - x); ++i) {
      for (int lane = 0; lane < kHalf; ++lane) {
        const int64_t place = (x + i) * width + own + lane;
        float value = float(sums[i][lane]) * c.scale[own + lane] + c.bias[own + lane];
        if (c.shortcut) value += float(c.central(rows)[place]) * c.shortcut[own + lane];
        target[place] = uint8_t(std::nearbyint(value > 0 ? lesser<float>(value, UINT8_MAX) : 0));
      }
    }
  }
}

// Calls block(c, rows, x, channel, target) over the output's rows from `begin` to `end`.
template <class Block>
inline void for_blocks(const Convolution& c, int64_t begin, int64_t end, int channels, const Block& block) {
  const int64_t height = c.output.size[3], depth = c.output.size[2], width = c.output.size[1];
  std::vector<uint8_t> rows(c.side * c.side * c.row_bytes(), c.zero);
  for (int64_t row = begin; row < end; ++row) {
    const int64_t n = row / height / depth, z = row / height % depth, y = row % height;
    c.gather(n, z, y, rows.data());
    for (int64_t channel = 0; channel < width; channel += channels) {
      for (int64_t x = 0; x < c.output.size[4]; x += kOutputs) block(c, rows.data(), x, channel, c.output.at(n, z, y, 0));
    }
  }
}

NODULENET_END_KERNELS

#if defined(__x86_64__)
#define NODULENET_VNNI __attribute__((target("avx512f,avx512vnni")))

// The outputs from `x` on, in kColumns vectors of channels from `channel` on. Loads limit the speed, so where
// kShared neighbouring outputs read the same bytes, one load serves them all.
template <int kColumns, int kShared>
NODULENET_VNNI void convolve_block(const Convolution& c, const uint8_t* rows, int64_t x, int64_t channel,
                                   uint8_t* target) {
  const int64_t depth = c.input.size[1], width = c.output.size[1];
  const int64_t step = c.stride * depth, run = c.side * depth / kShared, row_bytes = c.row_bytes();
  __m512i sums[kOutputs][kColumns] = {};
  for (int tap = 0; tap < c.side * c.side; ++tap) {
    const int8_t* weight = c.weight + tap * kShared * run * width + channel * kGroup;
    const uint8_t* first = rows + tap * row_bytes + x * step;
    for (const uint8_t* bytes = first; bytes < first + run; bytes += kGroup, weight += width * kGroup) {
      __m512i weights[kShared][kColumns];
      for (int k = 0; k < kShared; ++k) {
        for (int j = 0; j < kColumns; ++j) {
          weights[k][j] = _mm512_loadu_si512(weight + k * run * width + j * kChannelStep * kGroup);
        }
      }
#pragma GCC unroll 14
      for (int i = 0; i < kOutputs + kShared - 1; ++i) {
        int32_t group;
        std::memcpy(&group, bytes + i * step, kGroup);
        const __m512i values = _mm512_set1_epi32(group);
#pragma GCC unroll 3
        for (int k = 0; k < kShared; ++k) {
          if (i < k || i - k >= kOutputs) continue;
          for (int j = 0; j < kColumns; ++j) sums[i - k][j] = _mm512_dpbusd_epi32(sums[i - k][j], values, weights[k][j]);
        }
      }
    }
  }

  const uint8_t* central = c.shortcut ? c.central(rows) : nullptr;
  const int64_t count = c.output.size[4] - x;
#pragma GCC unroll 2
  for (int j = 0; j < kColumns; ++j) {
    const int64_t own = channel + j * kChannelStep;
    const __m512 scale = _mm512_loadu_ps(c.scale + own), bias = _mm512_loadu_ps(c.bias + own);
    const __m512 shortcut = central ? _mm512_loadu_ps(c.shortcut + own) : _mm512_setzero_ps();
#pragma GCC unroll 12
    for (int i = 0; i < kOutputs; ++i) {
      if (i >= count) break;
      const int64_t place = (x + i) * width + own;
      __m512 value = _mm512_cvtepi32_ps(sums[i][j]) * scale + bias;
      if (central) {
        const __m128i before = _mm_loadu_si128(reinterpret_cast<const __m128i*>(central + place));
        value += _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(before)) * shortcut;
      }
      const __m512i rectified = _mm512_cvtps_epi32(_mm512_max_ps(value, _mm512_setzero_ps()));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(target + place), _mm512_cvtusepi32_epi8(rectified));
    }
  }
}

inline void convolve_with_vnni(const Convolution& c) {
  const bool has_pairs = c.output.size[1] % (2 * kChannelStep) == 0;
  const auto sharing = has_pairs ? convolve_block<2, 3> : convolve_block<1, 3>;
  const auto apart = has_pairs ? convolve_block<2, 1> : convolve_block<1, 1>;
  const auto block = c.side == 3 && c.stride == 1 ? sharing : apart;
  torch::stable::parallel_for(0, c.row_count(), kRowsPerTask, [&](int64_t begin, int64_t end) {
    for_blocks(c, begin, end, (has_pairs ? 2 : 1) * kChannelStep, block);
  });
}
#endif

inline void convolve(const Convolution& c) {
#if defined(__x86_64__)
  if (instructions() == Instructions::kAvx512 && __builtin_cpu_supports("avx512vnni")) return convolve_with_vnni(c);
#endif
  parallel(c.row_count(), kRowsPerTask, [&](int64_t begin, int64_t end) NODULENET_KERNEL_LAMBDA {
    for_blocks(c, begin, end, kChannelStep, [](const auto&... where) NODULENET_KERNEL_LAMBDA {
      convolve_block_plainly(where...);
    });
  });
}

}  // namespace nodulenet::cpu::int8
