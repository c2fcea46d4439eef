// A 3x3x3 convolution with padding 1 by Winograd's F(2, 3) along each axis (Lavin and Gray, CVPR 2016): a tile of
// 2x2x2 outputs takes 64 products for each pair of channels, not 216. Volumes are float32 and channels-last.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "../common/roi_align.h"
#include "simd.h"

namespace nodulenet::cpu::winograd {
NODULENET_BEGIN_KERNELS

constexpr int kPoints = 64;  // of a transformed tile or filter
constexpr int kTiles = 12;   // that are multiplied together: as many sums as the registers hold
constexpr int kChannelStep = 8;

template <class V>
inline std::array<V, 4> filter_line(V a, V b, V c) {
  return {a, (a + b + c) * 0.5f, (a - b + c) * 0.5f, c};
}

template <class V>
inline std::array<V, 4> input_line(V a, V b, V c, V d) {
  return {a - c, b + c, c - b, b - d};
}

template <class V>
inline std::array<V, 2> output_line(V a, V b, V c, V d) {
  return {a + b + c, b - c - d};
}

// From [3][3][3][pairs] to [4][4][4][pairs], for the pairs of channels from `first` on that fill a vector.
template <class V>
inline void transform_filter(const float* weight, float* points, int64_t pairs, int64_t first) {
  std::array<V, 4> along_x[3][3], along_y[3][4];
  for (int z = 0; z < 3; ++z) {
    for (int y = 0; y < 3; ++y) {
      const float* line = weight + (z * 9 + y * 3) * pairs + first;
      along_x[z][y] = filter_line(load<V>(line), load<V>(line + pairs), load<V>(line + 2 * pairs));
    }
    for (int x = 0; x < 4; ++x) along_y[z][x] = filter_line(along_x[z][0][x], along_x[z][1][x], along_x[z][2][x]);
  }
  for (int y = 0; y < 4; ++y) {
    for (int x = 0; x < 4; ++x) {
      const auto along_z = filter_line(along_y[0][x][y], along_y[1][x][y], along_y[2][x][y]);
      for (int z = 0; z < 4; ++z) store(points + (z * 16 + y * 4 + x) * pairs + first, along_z[z]);
    }
  }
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

// One vector of channels of a tile's eight outputs, in the order z, y, x.
template <class V>
inline std::array<V, 8> transform_output(const float* points, int64_t point_stride) {
  std::array<V, 2> along_y[4][2];
#pragma GCC unroll 1
  for (int z = 0; z < 4; ++z) {
    std::array<V, 2> along_x[4];
    for (int y = 0; y < 4; ++y) {
      const auto at = [&](int x) { return load<V>(points + (z * 16 + y * 4 + x) * point_stride); };
      along_x[y] = output_line(at(0), at(1), at(2), at(3));
    }
    for (int x = 0; x < 2; ++x) along_y[z][x] = output_line(along_x[0][x], along_x[1][x], along_x[2][x], along_x[3][x]);
  }
  std::array<V, 8> outputs;
  for (int y = 0; y < 2; ++y) {
    for (int x = 0; x < 2; ++x) {
      const auto along_z = output_line(along_y[0][x][y], along_y[1][x][y], along_y[2][x][y], along_y[3][x][y]);
      outputs[y * 2 + x] = along_z[0], outputs[4 + y * 2 + x] = along_z[1];
    }
  }
  return outputs;
}

// products[kTiles][width] = tiles[kTiles][depth] x filter[depth][width], in blocks that are kColumns vectors wide.
template <class V, int kColumns>
inline void multiply(const float* tiles, const float* filter, float* products, int64_t depth, int64_t width) {
  constexpr int kRows = kTiles / kColumns, kStep = sizeof(V) / sizeof(float);
  for (int64_t column = 0; column < width; column += kColumns * kStep) {
    for (int row = 0; row < kTiles; row += kRows) {
      V sums[kRows][kColumns] = {};
#pragma GCC unroll 2
      for (int64_t k = 0; k < depth; ++k) {
        V weights[kColumns];
        for (int c = 0; c < kColumns; ++c) weights[c] = load<V>(filter + k * width + column + c * kStep);
#pragma GCC unroll 12
        for (int r = 0; r < kRows; ++r) {
          for (int c = 0; c < kColumns; ++c) sums[r][c] += weights[c] * tiles[(row + r) * depth + k];
        }
      }
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        for (int c = 0; c < kColumns; ++c) store(products + (row + r) * width + column + c * kStep, sums[r][c]);
      }
    }
  }
}

// Floats that start on a cache line, so that no vector straddles two.
class Scratch {
 public:
  explicit Scratch(int64_t count) : lines_(ceil_div(count, int64_t(16))) {}
  float* data() { return lines_.front().values; }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines_;
};

struct Tile {
  int64_t n, z, y, x;  // its first output
};

struct TiledInput {
  Volume<const float> input;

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

  // A tile's eight voxels in a volume of the input's size, in the order z, y, x. Those beyond its border are null.
  template <class T>
  std::array<T*, 8> outputs_of(Tile tile, const Volume<T>& volume) const {
    std::array<T*, 8> voxels;
    for (int i = 0; i < 8; ++i) {
      const int64_t z = tile.z + i / 4, y = tile.y + i / 2 % 2, x = tile.x + i % 2;
      voxels[i] = holds(z, y, x) ? volume.at(tile.n, z, y, x) : nullptr;
    }
    return voxels;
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
};

struct Convolution : TiledInput {
  Volume<float> output;
  const float* filter;  // [kPoints][input channels][output channels]
  const float* bias;
  bool relu;

  template <class V>
  void write(Tile tile, const float* points, int64_t point_stride) const {
    const auto voxels = outputs_of(tile, output);
    for (int64_t c = 0; c < output.size[1]; c += sizeof(V) / sizeof(float)) {
      const auto sums = transform_output<V>(points + c, point_stride);
      for (int i = 0; i < 8; ++i) {
        V value = sums[i] + load<V>(bias + c);
        if (relu) value = value < 0 ? V{} : value;  // A NaN stays.
        if (voxels[i]) store(voxels[i] + c, value);
      }
    }
  }

  template <class V>
  void run(int64_t begin, int64_t end) const {
    const int64_t depth = input.size[1], width = output.size[1];
    // A point's products take the slot that the point before it has just left, which is still in the cache.
    // The extra cache line keeps the slots from sharing the cache's sets.
    const int64_t slot = kTiles * std::max(depth, width) + 16;
    Scratch slots((kPoints + 1) * slot), padded(kPoints * depth);
    float *products = slots.data(), *points = products + slot;
    const bool has_pairs = width % (2 * sizeof(V) / sizeof(float)) == 0;
    Tile next = tile_at(begin), tiles[kTiles];
    for (int64_t first = begin; first < end; first += kTiles) {
      const int count = int(std::min<int64_t>(kTiles, end - first));
      for (int t = 0; t < count; ++t, next = after(next)) {
        tiles[t] = next;
        read<V>(next, padded.data(), points + t * depth, slot);
      }
      for (int p = 0; p < kPoints; ++p) {
        const float* weights = filter + p * depth * width;
        if (has_pairs) multiply<V, 2>(points + p * slot, weights, products + p * slot, depth, width);
        else multiply<V, 1>(points + p * slot, weights, products + p * slot, depth, width);
      }
      for (int t = 0; t < count; ++t) write<V>(tiles[t], products + t * width, slot);
    }
  }
};

// `weight` is [3][3][3][input channels][output channels], both multiples of kChannelStep.
inline void convolve(Volume<const float> input, const float* weight, const float* bias, bool relu,
                     Volume<float> output) {
  const int64_t pairs = input.size[1] * output.size[1];
  Scratch filter(kPoints * pairs);
  parallel(pairs / kChannelStep, 128, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      transform_filter<Vector<float>>(weight, filter.data(), pairs, i * kChannelStep);
    }
  });
  const Convolution convolution{{input}, output, filter.data(), bias, relu};
  const auto task = [&](auto bytes, int64_t begin, int64_t end) {
    convolution.run<Vector<float, decltype(bytes)::value>>(begin, end);
  };
  parallel_rows<float>(convolution.tile_count(), kTiles, std::gcd(input.size[1], output.size[1]), task);
}

NODULENET_END_KERNELS
}  // namespace nodulenet::cpu::winograd
