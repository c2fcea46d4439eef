// The gradient of convolution.h's weight, by Winograd's F(2, 3) along each axis. Each transformed input tile is
// multiplied with its transformed output gradient, the products are summed over the tiles, and the sums go back through
// the filter's transform.
#pragma once

#include "convolution.h"

namespace nodulenet::cpu::winograd {
NODULENET_BEGIN_KERNELS

constexpr int kPoints = 64;  // of a transformed tile or filter
constexpr int kTaps = 27;
constexpr int kSummedTiles = 32;  // whose products are summed in registers
// The tiles are summed in parts that do not depend on the number of threads, so neither does the result.
constexpr int64_t kTilesPerPart = 256;
constexpr int64_t kMaxParts = 16;

template <class V>
inline std::array<V, 4> input_line(V a, V b, V c, V d) {
  return {a - c, b + c, c - b, b - d};
}

// The transposes of the output's and the filter's transforms.
template <class V>
inline std::array<V, 4> gradient_line(V a, V b) {
  return {a, a + b, a - b, -b};
}

template <class V>
inline std::array<V, 3> taps_line(V a, V b, V c, V d) {
  return {a + (b + c) * 0.5f, (b - c) * 0.5f, (b + c) * 0.5f + d};
}

// One vector of channels of the 4x4x4 voxels from `corner` on, whose z, y and x are `strides` apart.
template <class V>
inline void transform_input(const float* corner, const int64_t* strides, float* points, int64_t point_stride) {
  const int64_t dz = strides[0], dy = strides[1], dx = strides[2];
  V planes[4][16];
  for (int z = 0; z < 4; ++z) {
    std::array<V, 4> along_x[4];
#pragma GCC unroll 4
    for (int y = 0; y < 4; ++y) {
      const float* line = corner + z * dz + y * dy;
      along_x[y] = input_line(load<V>(line), load<V>(line + dx), load<V>(line + 2 * dx), load<V>(line + 3 * dx));
    }
#pragma GCC unroll 4
    for (int x = 0; x < 4; ++x) {
      const auto along_y = input_line(along_x[0][x], along_x[1][x], along_x[2][x], along_x[3][x]);
      for (int y = 0; y < 4; ++y) planes[z][y * 4 + x] = along_y[y];
    }
  }
#pragma GCC unroll 1
  for (int i = 0; i < 16; ++i) {
    const auto along_z = input_line(planes[0][i], planes[1][i], planes[2][i], planes[3][i]);
    for (int z = 0; z < 4; ++z) store(points + (z * 16 + i) * point_stride, along_z[z]);
  }
}

// One vector of channels of the gradient at a tile's eight outputs, in the order z, y, x.
template <class V>
inline void transform_gradient(const V (&outputs)[8], float* points, int64_t point_stride) {
  std::array<V, 4> along_x[4];
  for (int i = 0; i < 4; ++i) along_x[i] = gradient_line(outputs[2 * i], outputs[2 * i + 1]);
#pragma GCC unroll 4
  for (int x = 0; x < 4; ++x) {
    const auto lower = gradient_line(along_x[0][x], along_x[1][x]), upper = gradient_line(along_x[2][x], along_x[3][x]);
    for (int y = 0; y < 4; ++y) {
      const auto along_z = gradient_line(lower[y], upper[y]);
      for (int z = 0; z < 4; ++z) store(points + (z * 16 + y * 4 + x) * point_stride, along_z[z]);
    }
  }
}

// From [4][4][4][stride] to [3][3][3][pairs], for the pairs of channels that fill a vector.
template <class V>
inline void transform_sums(const float* points, int64_t point_stride, float* taps, int64_t pairs) {
  std::array<V, 3> along_y[4][3];
#pragma GCC unroll 1
  for (int z = 0; z < 4; ++z) {
    std::array<V, 3> along_x[4];
    for (int y = 0; y < 4; ++y) {
      const auto at = [&](int x) { return load<V>(points + (z * 16 + y * 4 + x) * point_stride); };
      along_x[y] = taps_line(at(0), at(1), at(2), at(3));
    }
    for (int x = 0; x < 3; ++x) along_y[z][x] = taps_line(along_x[0][x], along_x[1][x], along_x[2][x], along_x[3][x]);
  }
  for (int y = 0; y < 3; ++y) {
    for (int x = 0; x < 3; ++x) {
      const auto along_z = taps_line(along_y[0][x][y], along_y[1][x][y], along_y[2][x][y], along_y[3][x][y]);
      for (int z = 0; z < 3; ++z) store(taps + (z * 9 + y * 3 + x) * pairs, along_z[z]);
    }
  }
}

// sums[depth][width] += tiles[count][depth] transposed x grads[count][width], in blocks of kColumns vectors.
template <class V, int kColumns>
inline void accumulate(const float* tiles, const float* grads, float* sums, int count, int64_t depth, int64_t width) {
  constexpr int kRows = kChannelStep / kColumns, kStep = sizeof(V) / sizeof(float);
  for (int64_t row = 0; row < depth; row += kRows) {
    for (int64_t column = 0; column < width; column += kColumns * kStep) {
      V block[kRows][kColumns] = {};
#pragma GCC unroll 2
      for (int t = 0; t < count; ++t) {
        V grad[kColumns];
        for (int c = 0; c < kColumns; ++c) grad[c] = load<V>(grads + t * width + column + c * kStep);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          for (int c = 0; c < kColumns; ++c) block[r][c] += grad[c] * tiles[t * depth + row + r];
        }
      }
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        for (int c = 0; c < kColumns; ++c) {
          float* sum = sums + (row + r) * width + column + c * kStep;
          store(sum, load<V>(sum) + block[r][c]);
        }
      }
    }
  }
}

struct Tile {
  int64_t n, z, y, x;  // its first output
};

struct WeightGradient {
  Volume<const float> input;
  Volume<const float> grad;

  int64_t tiles_along(int axis) const { return (input.size[2 + axis] + 1) / 2; }
  int64_t tile_count() const { return input.size[0] * tiles_along(0) * tiles_along(1) * tiles_along(2); }

  Tile tile_at(int64_t index) const {
    const int64_t row = index / tiles_along(2), plane = row / tiles_along(1);
    return {plane / tiles_along(0), plane % tiles_along(0) * 2, row % tiles_along(1) * 2, index % tiles_along(2) * 2};
  }

  Tile after(Tile tile) const {
    if (tile.x + 2 < input.size[4]) return {tile.n, tile.z, tile.y, tile.x + 2};
    if (tile.y + 2 < input.size[3]) return {tile.n, tile.z, tile.y + 2, 0};
    return tile.z + 2 < input.size[2] ? Tile{tile.n, tile.z + 2, 0, 0} : Tile{tile.n + 1, 0, 0, 0};
  }

  bool holds(int64_t z, int64_t y, int64_t x) const {
    return z >= 0 && y >= 0 && x >= 0 && z < input.size[2] && y < input.size[3] && x < input.size[4];
  }

  // A tile at the border is first copied to `padded`.
  template <class V>
  void read(Tile tile, float* padded, float* points, int64_t point_stride) const {
    constexpr int kStep = sizeof(V) / sizeof(float);
    const int64_t channels = input.size[1], padded_strides[3] = {16 * channels, 4 * channels, channels};
    const bool is_inside = holds(tile.z - 1, tile.y - 1, tile.x - 1) && holds(tile.z + 2, tile.y + 2, tile.x + 2);
    for (int i = 0; !is_inside && i < kPoints; ++i) {
      const int64_t z = tile.z - 1 + i / 16, y = tile.y - 1 + i / 4 % 4, x = tile.x - 1 + i % 4;
      const float* voxel = holds(z, y, x) ? input.at(tile.n, z, y, x) : nullptr;
      for (int64_t c = 0; c < channels; c += kStep) store(padded + i * channels + c, voxel ? load<V>(voxel + c) : V{});
    }
    const float* corner = is_inside ? input.at(tile.n, tile.z - 1, tile.y - 1, tile.x - 1) : padded;
    for (int64_t c = 0; c < channels; c += kStep) {
      transform_input<V>(corner + c, is_inside ? input.stride + 2 : padded_strides, points + c, point_stride);
    }
  }

  template <class V>
  void read_gradient(Tile tile, float* points, int64_t point_stride) const {
    const float* voxels[8];  // in the order z, y, x; null beyond the border
    for (int i = 0; i < 8; ++i) {
      const int64_t z = tile.z + i / 4, y = tile.y + i / 2 % 2, x = tile.x + i % 2;
      voxels[i] = holds(z, y, x) ? grad.at(tile.n, z, y, x) : nullptr;
    }
    for (int64_t c = 0; c < grad.size[1]; c += sizeof(V) / sizeof(float)) {
      V outputs[8];
      for (int i = 0; i < 8; ++i) outputs[i] = voxels[i] ? load<V>(voxels[i] + c) : V{};
      transform_gradient(outputs, points + c, point_stride);
    }
  }

  // Writes these tiles' share of the gradient to `taps`.
  template <class V>
  void run(int64_t begin, int64_t end, float* taps) const {
    constexpr int kStep = sizeof(V) / sizeof(float);
    const int64_t depth = input.size[1], width = grad.size[1], pairs = depth * width;
    // The extra cache lines keep the points from sharing the cache's sets.
    const int64_t slot = kSummedTiles * (depth + width) + 16, sum_slot = pairs + 16;
    Scratch slots(kPoints * slot), sums(kPoints * sum_slot), padded(kPoints * depth);
    float *points = slots.data(), *grads = points + kSummedTiles * depth;
    const bool has_pairs = width % (2 * kStep) == 0;
    Tile tile = tile_at(begin);
    for (int64_t first = begin; first < end; first += kSummedTiles) {
      const int count = int(std::min<int64_t>(kSummedTiles, end - first));
      for (int t = 0; t < count; ++t, tile = after(tile)) {
        read<V>(tile, padded.data(), points + t * depth, slot);
        read_gradient<V>(tile, grads + t * width, slot);
      }
      for (int p = 0; p < kPoints; ++p) {
        float* sum = sums.data() + p * sum_slot;
        if (has_pairs) accumulate<V, 2>(points + p * slot, grads + p * slot, sum, count, depth, width);
        else accumulate<V, 1>(points + p * slot, grads + p * slot, sum, count, depth, width);
      }
    }
    for (int64_t i = 0; i < pairs; i += kStep) transform_sums<V>(sums.data() + i, sum_slot, taps + i, pairs);
  }
};

// `weight` is [3][3][3][input channels][output channels], both multiples of kChannelStep.
inline void weight_gradient(Volume<const float> input, Volume<const float> grad, float* weight) {
  const WeightGradient gradient{input, grad};
  const int64_t count = gradient.tile_count(), size = kTaps * input.size[1] * grad.size[1];
  const int64_t parts = std::min(ceil_div(count, kTilesPerPart), kMaxParts);
  std::vector<float> shares(parts * size);
  const auto task = [&](auto bytes, int64_t begin, int64_t end) {
    using V = Vector<float, decltype(bytes)::value>;
    for (int64_t part = begin; part < end; ++part) {
      gradient.run<V>(count * part / parts, count * (part + 1) / parts, shares.data() + part * size);
    }
  };
  parallel_rows<float>(parts, 1, std::gcd(input.size[1], grad.size[1]), task);
  parallel(size / kChannelStep, 1024, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * kChannelStep; i < end * kChannelStep; i += kChannelStep) {
      Vector<float> sum{};
      for (int64_t part = 0; part < parts; ++part) sum += load<Vector<float>>(shares.data() + part * size + i);
      store(weight + i, sum);
    }
  });
}

NODULENET_END_KERNELS
}  // namespace nodulenet::cpu::winograd
