// Linear samples of a volume on grids that have its axes. Beyond its border, the edge repeats.
#pragma once

#include <utility>
#include <vector>

#include "simd.h"

namespace nodulenet::cpu {
NODULENET_BEGIN_KERNELS

// The voxels on either side of a position along one axis, as offsets in memory, and the share of the second.
struct Between {
  int64_t before, after;
  float share;

  template <class V>
  V mix(V first, V second) const {
    return first + (second - first) * share;
  }
};

// Voxel i's value lies at position i. A NaN is taken as 0.
inline std::vector<Between> locate(const float* positions, int64_t count, int64_t voxels, int64_t stride) {
  std::vector<Between> places(count);
  for (int64_t i = 0; i < count; ++i) {
    const double position = positions[i] > 0 ? lesser<double>(positions[i], voxels - 1) : 0;
    const int64_t before = int64_t(position);
    places[i] = {before * stride, lesser(before + 1, voxels - 1) * stride, float(position - before)};
  }
  return places;
}

// One slice of the volume, sampled in its plane.
struct SampledSlice {
  int64_t grid = -1, offset = 0;
  std::vector<float> values;

  bool is(int64_t other_grid, int64_t other_offset) const { return grid == other_grid && offset == other_offset; }
};

// `z`, `y` and `x` hold each grid's places in turn; the output is [grids][depth][height][width].
template <class T>
void sample_linear(const T* volume, const std::vector<Between>& z, const std::vector<Between>& y,
                   const std::vector<Between>& x, int64_t grids, float* output) {
  const int64_t depth = z.size() / grids, height = y.size() / grids, width = x.size() / grids, area = height * width;
  const auto fill = [&](SampledSlice& slice, int64_t grid, int64_t offset) {
    if (slice.is(grid, offset)) return;
    slice.grid = grid, slice.offset = offset;
    slice.values.resize(area);
    for (int64_t row = 0; row < height; ++row) {
      const Between rows = y[grid * height + row];
      const T *upper = volume + offset + rows.before, *lower = volume + offset + rows.after;
      for (int64_t column = 0; column < width; ++column) {
        const Between at = x[grid * width + column];
        const auto within = [&](const T* line) { return at.mix<float>(line[at.before], line[at.after]); };
        slice.values[row * width + column] = rows.mix(within(upper), within(lower));
      }
    }
  };
  parallel(grids * depth, 8, [&](int64_t begin, int64_t end) {
    SampledSlice before, after;  // Neighbouring outputs mostly lie between the same two.
    for (int64_t plane = begin; plane < end; ++plane) {
      const int64_t grid = plane / depth;
      const Between at = z[plane];
      if (after.is(grid, at.before)) std::swap(before, after);
      fill(before, grid, at.before);
      fill(after, grid, at.after);
      const float *first = before.values.data(), *second = after.values.data();
      for_lanes<float>(area, [&](auto lanes, int64_t i) {
        using V = decltype(lanes);
        store(output + plane * area + i, at.mix(load<V>(first + i), load<V>(second + i)));
      });
    }
  });
}

NODULENET_END_KERNELS
}  // namespace nodulenet::cpu
