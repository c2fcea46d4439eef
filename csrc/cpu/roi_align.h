// ROIAlign on the CPU. Trilinear sampling and averaging are both separable, so a RoI is reduced one
// axis at a time (volume to plane, plane to row, row to cell): about 8 multiplications an output at
// ratio 2, where sampling each point takes 64.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "../common/roi_align.h"
#include "simd.h"

namespace nodulenet::cpu {
NODULENET_BEGIN_KERNELS

// The weights of one axis of one RoI, as a sparse matrix from the cells it touches to its bins.
template <class A>
struct AxisWeights {
  struct Entry {
    int slot;  // an index into `cells`
    A weight;
  };
  struct Bin {
    const Entry *first, *last;
    const Entry* begin() const { return first; }
    const Entry* end() const { return last; }
  };

  std::vector<int> cells;
  std::vector<Entry> entries;
  std::vector<size_t> starts;

  Bin bin(int64_t index) const { return {entries.data() + starts[index], entries.data() + starts[index + 1]}; }

  void build(const Axis<A>& axis, int64_t bins) {
    entries.clear();
    starts.assign(1, 0);
    for (int index = 0; index < bins; ++index) {
      for (int sample = axis.first(index), last = axis.last(index); sample < last; ++sample) {
        const Taps<A> taps = axis.taps(index, sample);
        add(taps.low, taps.low_weight);
        add(taps.high, taps.high_weight);
      }
      starts.push_back(entries.size());
    }
    cells.clear();
    for (const Entry& entry : entries) cells.push_back(entry.slot);
    std::sort(cells.begin(), cells.end());
    cells.erase(std::unique(cells.begin(), cells.end()), cells.end());
    for (Entry& entry : entries) entry.slot = int(std::lower_bound(cells.begin(), cells.end(), entry.slot) - cells.begin());
  }

 private:
  // Samples are in order, so a repeated cell is one of the bin's last two.
  void add(int cell, A weight) {
    if (weight == A(0)) return;
    for (size_t back = 1; back <= 2 && starts.back() + back <= entries.size(); ++back) {
      Entry& entry = entries[entries.size() - back];
      if (entry.slot == cell) {
        entry.weight += weight;
        return;
      }
    }
    entries.push_back({cell, weight});
  }
};

// A thread's working memory for one RoI at a time. `plane`, `row` and `cell` are channels-last.
template <class A>
struct Workspace {
  AxisWeights<A> z, y, x;
  std::vector<A> plane, row, cell;
  int64_t row_length = 0;

  template <class Features, class Pooled>
  void prepare(const A* roi, const Features& features, const Pooled& pooled, const Pooling& pooling) {
    const Axes<A> axes(roi, features, pooled, pooling);
    z.build(axes.z, pooled.size[2]);
    y.build(axes.y, pooled.size[3]);
    x.build(axes.x, pooled.size[4]);
    row_length = int64_t(x.cells.size()) * features.size[1];
    plane.resize(y.cells.size() * row_length);
    row.resize(row_length);
    cell.resize(features.size[1]);
  }

  // Calls body(part of the plane, its place in the volume, length) over one depth of `volume`.
  template <class T, class Body>
  void for_runs(const Volume<T>& volume, int64_t batch, int depth, const Body& body) {
    const int64_t channels = volume.size[1], count = x.cells.size();
    if (count == 0) return;
    const bool one_run =
        volume.stride[1] == 1 && volume.stride[4] == channels && x.cells.back() - x.cells.front() + 1 == count;
    A* part = plane.data();
    for (const int height : y.cells) {
      for (int64_t slot = 0; slot < (one_run ? 1 : count); ++slot) {
        body(part + slot * channels, volume.at(batch, depth, height, x.cells[slot]), one_run ? row_length : channels);
      }
      part += row_length;
    }
  }
};

template <class A, class T>
inline void add_scaled(A* target, const T* source, int64_t stride, A weight, int64_t count) {
  if (stride != 1) {
    for (int64_t i = 0; i < count; ++i) target[i] += weight * A(source[i * stride]);
    return;
  }
  for_lanes<A>(count, [&](auto lanes, int64_t i) {
    using V = decltype(lanes);
    store(target + i, load<V>(target + i) + weight * load<V>(source + i));
  });
}

// target = the weighted sum of the lines of `source` that the bin names.
template <class A, class T>
inline void mix(T* target, const A* source, typename AxisWeights<A>::Bin bin, int64_t length) {
  for_lanes<A>(length, [&](auto sum, int64_t i) {
    for (const auto& entry : bin) sum += entry.weight * load<decltype(sum)>(source + entry.slot * length + i);
    store(target + i, sum);
  });
}

// The transpose of `mix`.
template <class A>
inline void spread(A* target, const A* source, typename AxisWeights<A>::Bin bin, int64_t length) {
  for (const auto& entry : bin) add_scaled(target + entry.slot * length, source, 1, entry.weight, length);
}

template <class T, class A = Wide<T>>
void pool_roi(const Volume<const T>& input, int64_t batch, const Volume<T>& output, int64_t k, Workspace<A>& work) {
  const int64_t channels = input.size[1];
  for (int64_t d = 0; d < output.size[2]; ++d) {
    std::fill(work.plane.begin(), work.plane.end(), A(0));
    for (const auto& entry : work.z.bin(d)) {
      work.for_runs(input, batch, work.z.cells[entry.slot], [&](A* part, const T* source, int64_t length) {
        add_scaled(part, source, input.stride[1], entry.weight, length);
      });
    }
    for (int64_t h = 0; h < output.size[3]; ++h) {
      mix(work.row.data(), work.plane.data(), work.y.bin(h), work.row_length);
      for (int64_t w = 0; w < output.size[4]; ++w) {
        T* target = output.at(k, d, h, w);
        if (output.stride[1] == 1) {
          mix(target, work.row.data(), work.x.bin(w), channels);
          continue;
        }
        mix(work.cell.data(), work.row.data(), work.x.bin(w), channels);
        for (int64_t c = 0; c < channels; ++c) target[c * output.stride[1]] = T(work.cell[c]);
      }
    }
  }
}

template <class T, class A = Wide<T>>
void roi_align_forward(const Volume<const T>& input, const A* rois, const Volume<T>& output, const Pooling& pooling) {
  const int64_t per_roi = output.size[1] * output.size[2] * output.size[3] * output.size[4];
  parallel(output.size[0], 8192 / per_roi, [&](int64_t begin, int64_t end) {
    Workspace<A> work;
    for (int64_t k = begin; k < end; ++k) {
      const int64_t batch = batch_of(rois + 7 * k, input.size[0], pooling);
      if (batch < 0) {
        std::fill_n(output.at(k, 0, 0, 0), per_roi, T(std::numeric_limits<A>::quiet_NaN()));
        continue;
      }
      work.prepare(rois + 7 * k, input, output, pooling);
      pool_roi(input, batch, output, k, work);
    }
  });
}

// Spreads one depth of a RoI's gradient over `work.plane`.
template <class T, class A = Wide<T>>
void spread_depth(const Volume<const T>& grad, int64_t k, int64_t d, Workspace<A>& work) {
  const int64_t channels = grad.size[1], stride = grad.stride[1];
  A* cell = work.cell.data();
  std::fill(work.plane.begin(), work.plane.end(), A(0));
  for (int64_t h = 0; h < grad.size[3]; ++h) {
    std::fill(work.row.begin(), work.row.end(), A(0));
    for (int64_t w = 0; w < grad.size[4]; ++w) {
      const T* source = grad.at(k, d, h, w);
      for_lanes<A>(channels, [&](auto lanes, int64_t c) {
        if constexpr (std::is_arithmetic_v<decltype(lanes)>) {
          lanes = A(source[c * stride]);
        } else {
          for (int lane = 0; lane < kLanes<A>; ++lane) lanes[lane] = A(source[(c + lane) * stride]);
        }
        store(cell + c, lanes);
      });
      spread(work.row.data(), cell, work.x.bin(w), channels);
    }
    spread(work.plane.data(), work.row.data(), work.y.bin(h), work.row_length);
  }
}

// Each thread owns a range of the gradient's planes, so there are no atomics, and the result
// does not depend on the number of threads. `sums` is channels-last.
template <class T, class A = Wide<T>>
void roi_align_backward(const Volume<const T>& grad, const A* rois, const Volume<A>& sums, const Pooling& pooling) {
  const int64_t depth = sums.size[2], per_plane = sums.size[1] * sums.size[3] * sums.size[4];
  parallel(sums.size[0] * depth, 1, [&](int64_t begin, int64_t end) {
    std::fill(sums.data + begin * per_plane, sums.data + end * per_plane, A(0));
    Workspace<A> work;
    for (int64_t k = 0; k < grad.size[0]; ++k) {
      const int64_t batch = batch_of(rois + 7 * k, sums.size[0], pooling);
      if (batch < 0 || (batch + 1) * depth <= begin || batch * depth >= end) continue;
      work.prepare(rois + 7 * k, sums, grad, pooling);
      for (int64_t d = 0; d < grad.size[2]; ++d) {
        bool spread_out = false;
        for (const auto& entry : work.z.bin(d)) {
          const int z = work.z.cells[entry.slot];
          if (batch * depth + z < begin || batch * depth + z >= end) continue;
          if (!spread_out) spread_depth(grad, k, d, work);
          spread_out = true;
          work.for_runs(sums, batch, z, [&](const A* part, A* target, int64_t length) {
            add_scaled(target, part, 1, entry.weight, length);
          });
        }
      }
    }
  });
}

NODULENET_END_KERNELS
}  // namespace nodulenet::cpu
