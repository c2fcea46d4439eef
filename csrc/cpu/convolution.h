// A 3x3x3 convolution with padding 1, by Winograd's F(4, 3) along z and y (Lavin and Gray, CVPR 2016): 4x4 outputs take
// 108 products for each pair of channels, not 432. Volumes are float32 and channels-last, so the three taps along x are
// adjacent, and go straight into the matrix product.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "../common/roi_align.h"
#include "simd.h"

namespace nodulenet::cpu::winograd {
NODULENET_BEGIN_KERNELS

constexpr int kChannelStep = 8;

// Floats that start on a cache line, so that no vector straddles two.
class Scratch {
 public:
  explicit Scratch(int64_t count) : lines_(ceil_div(count, 16)) {}
  float* data() { return lines_.front().values; }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines_;
};

namespace forward {

constexpr int kOutputs = 4, kInputs = 6;  // along z and along y
constexpr int kPoints = kInputs * kInputs;
constexpr int kLength = 36;     // of a tile along x, at most
constexpr int kBlockRows = 42;  // of several tiles, which are multiplied with a filter while it is in the cache
constexpr int kSums = 12;       // as many as the registers hold

// The polynomials are evaluated at 0, +-a, +-b and infinity. These round less than the usual 1 and 2, and ab is 1.
constexpr float a = 2.0f / 3, b = 1.5f, a2 = a * a, b2 = b * b;

template <class V>
inline std::array<V, kInputs> filter_line(V g0, V g1, V g2) {
  constexpr float over_a = 1 / (2 * a2 * (a2 - b2)), over_b = 1 / (2 * b2 * (b2 - a2));
  const V even_a = g0 + a2 * g2, even_b = g0 + b2 * g2;
  return {g0, (even_a + a * g1) * over_a, (even_a - a * g1) * over_a, (even_b + b * g1) * over_b,
          (even_b - b * g1) * over_b, g2};
}

template <class V>
inline std::array<V, kInputs> input_line(V d0, V d1, V d2, V d3, V d4, V d5) {
  const V even_a = d4 - b2 * d2, odd_a = d3 - b2 * d1, even_b = d4 - a2 * d2, odd_b = d3 - a2 * d1;
  return {d0 + even_a - a2 * d2, even_a + a * odd_a, even_a - a * odd_a,
          even_b + b * odd_b,    even_b - b * odd_b, d5 - b2 * odd_b - a2 * d3};
}

template <class V>
inline std::array<V, kOutputs> output_line(V m0, V m1, V m2, V m3, V m4, V m5) {
  const V even_a = m1 + m2, odd_a = m1 - m2, even_b = m3 + m4, odd_b = m3 - m4;
  return {m0 + even_a + even_b, a * odd_a + b * odd_b, a2 * even_a + b2 * even_b, m5 + a2 * a * odd_a + b2 * b * odd_b};
}

// From [3][3][size] to [kPoints][size], for as many of the `size` as fill a vector.
template <class V>
inline void transform_filter(const float* weight, float* points, int64_t size) {
  std::array<V, kInputs> along_y[3];
  for (int z = 0; z < 3; ++z) {
    const float* line = weight + z * 3 * size;
    along_y[z] = filter_line(load<V>(line), load<V>(line + size), load<V>(line + 2 * size));
  }
  for (int y = 0; y < kInputs; ++y) {
    const auto along_z = filter_line(along_y[0][y], along_y[1][y], along_y[2][y]);
    for (int z = 0; z < kInputs; ++z) store(points + (z * kInputs + y) * size, along_z[z]);
  }
}

// One vector from `offset` in each of a tile's lines, which are in the order z, y.
template <class V>
inline void transform_input(const float* const* lines, int64_t offset, float* points, int64_t point_stride) {
  std::array<V, kInputs> along_y[kInputs];
#pragma GCC unroll 1
  for (int z = 0; z < kInputs; ++z) {
    const auto at = [&](int y) { return load<V>(lines[z * kInputs + y] + offset); };
    along_y[z] = input_line(at(0), at(1), at(2), at(3), at(4), at(5));
  }
#pragma GCC unroll 1
  for (int y = 0; y < kInputs; ++y) {
    const auto at = [&](int z) { return along_y[z][y]; };
    const auto along_z = input_line(at(0), at(1), at(2), at(3), at(4), at(5));
#pragma GCC unroll 6
    for (int z = 0; z < kInputs; ++z) store(points + (z * kInputs + y) * point_stride, along_z[z]);
  }
}

// The reverse, with the bias and the ReLU.
template <class V>
inline void transform_output(const float* points, int64_t point_stride, V bias, bool relu, float* const* lines,
                             int64_t offset) {
  std::array<V, kOutputs> along_y[kInputs];
#pragma GCC unroll 1
  for (int z = 0; z < kInputs; ++z) {
    const auto at = [&](int y) { return load<V>(points + (z * kInputs + y) * point_stride); };
    along_y[z] = output_line(at(0), at(1), at(2), at(3), at(4), at(5));
  }
#pragma GCC unroll 1
  for (int y = 0; y < kOutputs; ++y) {
    const auto at = [&](int z) { return along_y[z][y]; };
    const auto along_z = output_line(at(0), at(1), at(2), at(3), at(4), at(5));
#pragma GCC unroll 4
    for (int z = 0; z < kOutputs; ++z) {
      V value = along_z[z] + bias;
      if (relu) value = value < 0 ? V{} : value;  // A NaN stays.
      store(lines[z * kOutputs + y] + offset, value);
    }
  }
}

// products[kRows][width] = rows[kRows][3 * depth] x filter[3 * depth][width]. The rows overlap: they are `depth` apart.
template <class V, int kRows, int kColumns>
inline void multiply_rows(const float* rows, const float* filter, float* products, int64_t depth, int64_t width) {
  constexpr int kStep = sizeof(V) / sizeof(float);
  for (int64_t column = 0; column < width; column += kColumns * kStep) {
    V sums[kRows][kColumns] = {};
#pragma GCC unroll 4
    for (int64_t k = 0; k < 3 * depth; ++k) {
      V weights[kColumns];
      for (int c = 0; c < kColumns; ++c) weights[c] = load<V>(filter + k * width + column + c * kStep);
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        for (int c = 0; c < kColumns; ++c) sums[r][c] += weights[c] * rows[r * depth + k];
      }
    }
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
      for (int c = 0; c < kColumns; ++c) store(products + r * width + column + c * kStep, sums[r][c]);
    }
  }
}

// At least `count` rows, and fewer than kSums more. The surplus lands where the next tile writes later, or in padding.
template <class V, int kColumns>
inline void multiply(const float* rows, const float* filter, float* products, int64_t count, int64_t depth,
                     int64_t width) {
  constexpr int kMany = kSums / kColumns, kFew = kMany * 2 / 3;
  for (int64_t row = 0; row < count;) {
    if (count - row <= kFew || (count - row > kMany && count - row <= 2 * kFew)) {
      multiply_rows<V, kFew, kColumns>(rows + row * depth, filter, products + row * width, depth, width);
      row += kFew;
    } else {
      multiply_rows<V, kMany, kColumns>(rows + row * depth, filter, products + row * width, depth, width);
      row += kMany;
    }
  }
}

struct Tile {
  int64_t n, z, y, x;  // its first output
  int64_t length;      // along x
  int64_t row;         // where it starts in its block
};

struct Convolution {
  Volume<const float> input;
  Volume<float> output;
  const float* filter;  // [kPoints][3][input channels][output channels]
  const float* bias;
  bool relu;

  int64_t tiles_along(int axis) const { return ceil_div(input.size[2 + axis], axis == 2 ? kLength : kOutputs); }
  int64_t tile_count() const { return input.size[0] * tiles_along(0) * tiles_along(1) * tiles_along(2); }

  Tile tile_at(int64_t index, int64_t row) const {
    const int64_t line = index / tiles_along(2), plane = line / tiles_along(1), x = index % tiles_along(2) * kLength;
    return {plane / tiles_along(0), plane % tiles_along(0) * kOutputs, line % tiles_along(1) * kOutputs, x,
            std::min<int64_t>(kLength, input.size[4] - x), row};
  }

  // The lines of a square of `kSide` from z and y on. Those beyond the volume's border are `beyond`.
  template <int kSide, class T>
  static auto lines_of(const Volume<T>& volume, int64_t n, int64_t z, int64_t y, int64_t x, T* beyond) {
    std::array<T*, kSide * kSide> lines;
    for (int i = 0; i < kSide * kSide; ++i) {
      const int64_t own_z = z + i / kSide, own_y = y + i % kSide;
      const bool is_inside = own_z >= 0 && own_y >= 0 && own_z < volume.size[2] && own_y < volume.size[3];
      lines[i] = is_inside ? volume.at(n, own_z, own_y, x) : beyond;
    }
    return lines;
  }

  // The tile's voxels along x, and one more at each end.
  template <class V>
  void read(Tile tile, const float* zeros, float* points, int64_t point_stride) const {
    constexpr int kStep = sizeof(V) / sizeof(float);
    const int64_t depth = input.size[1], first = std::max<int64_t>(tile.x - 1, 0);
    const auto lines = lines_of<kInputs>(input, tile.n, tile.z - 1, tile.y - 1, first, zeros);
    for (int64_t x = tile.x - 1; x <= tile.x + tile.length; ++x, points += depth) {
      if (x < 0 || x == input.size[4]) {
        for (int p = 0; p < kPoints; ++p) {
          for (int64_t c = 0; c < depth; c += kStep) store(points + p * point_stride + c, V{});
        }
        continue;
      }
      for (int64_t c = 0; c < depth; c += kStep) {
        transform_input<V>(lines.data(), (x - first) * depth + c, points + c, point_stride);
      }
    }
  }

  template <class V>
  void write(Tile tile, float* unused, const float* points, int64_t point_stride) const {
    const int64_t width = output.size[1];
    const auto lines = lines_of<kOutputs>(output, tile.n, tile.z, tile.y, tile.x, unused);
    for (int64_t voxel = 0; voxel < tile.length * width; voxel += width) {
      for (int64_t c = 0; c < width; c += sizeof(V) / sizeof(float)) {
        transform_output(points + voxel + c, point_stride, load<V>(bias + c), relu, lines.data(), voxel + c);
      }
    }
  }

  template <class V>
  void run(int64_t begin, int64_t end) const {
    const int64_t depth = input.size[1], width = output.size[1];
    // A point's products take the slot that the point before it has just left, which is still in the cache.
    // An odd number of cache lines keeps the slots from sharing the cache's sets.
    const int64_t slot = (ceil_div((kBlockRows + kSums) * std::max(depth, width), 16) | 1) * 16;
    Scratch slots((kPoints + 1) * slot), zeros((kLength + 2) * depth), unused(kLength * width);
    float *products = slots.data(), *points = products + slot;
    const bool has_pairs = width % (2 * sizeof(V) / sizeof(float)) == 0;
    std::vector<Tile> block;
    while (begin < end) {
      block.clear();
      for (int64_t row = 0; begin < end; ++begin) {
        const Tile tile = tile_at(begin, row);
        row += tile.length + 2;
        if (row > kBlockRows) break;
        read<V>(tile, zeros.data(), points + tile.row * depth, slot);
        block.push_back(tile);
      }
      for (int p = 0; p < kPoints; ++p) {
        const float* weights = filter + p * 3 * depth * width;
        for (const Tile& tile : block) {
          const float* rows = points + p * slot + tile.row * depth;
          float* sums = products + p * slot + tile.row * width;
          if (has_pairs) multiply<V, 2>(rows, weights, sums, tile.length, depth, width);
          else multiply<V, 1>(rows, weights, sums, tile.length, depth, width);
        }
      }
      for (const Tile& tile : block) write<V>(tile, unused.data(), products + tile.row * width, slot);
    }
  }
};

}  // namespace forward

// `weight` is [3][3][3][input channels][output channels], both multiples of kChannelStep. Voxels are adjacent along x.
inline void convolve(Volume<const float> input, const float* weight, const float* bias, bool relu,
                     Volume<float> output) {
  const int64_t size = 3 * input.size[1] * output.size[1];
  Scratch filter(forward::kPoints * size);
  parallel(size / kChannelStep, 256, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * kChannelStep; i < end * kChannelStep; i += kChannelStep) {
      forward::transform_filter<Vector<float>>(weight + i, filter.data() + i, size);
    }
  });
  const forward::Convolution convolution{input, output, filter.data(), bias, relu};
  const auto task = [&](auto bytes, int64_t begin, int64_t end) {
    convolution.run<Vector<float, decltype(bytes)::value>>(begin, end);
  };
  parallel_rows<float>(convolution.tile_count(), 4, std::gcd(input.size[1], output.size[1]), task);
}

NODULENET_END_KERNELS
}  // namespace nodulenet::cpu::winograd
