// ROIAlign on a GPU. Neighbouring threads take neighbouring channels of a channels-last tensor, so a
// warp reads or adds to one run of memory at each tap.
#pragma once

#include "../common/roi_align.h"
#include "launch.cuh"

namespace nodulenet::cuda {

struct Place {
  int64_t item, channel;
  int z, y, x;
};

// Takes the last digit, in base `size`, off `index`. 32-bit division is several times faster.
__device__ __forceinline__ int64_t split_off(int64_t& index, int64_t size) {
  const int64_t rest = (index | size) >> 32 ? index / size : int64_t(uint32_t(index) / uint32_t(size));
  const int64_t digit = index - rest * size;
  index = rest;
  return digit;
}

template <class T>
__device__ __forceinline__ Place place_of(int64_t index, const Volume<T>& volume, bool channels_fastest) {
  Place place;
  if (channels_fastest) place.channel = split_off(index, volume.size[1]);
  place.x = int(split_off(index, volume.size[4]));
  place.y = int(split_off(index, volume.size[3]));
  place.z = int(split_off(index, volume.size[2]));
  if (!channels_fastest) place.channel = split_off(index, volume.size[1]);
  place.item = index;
  return place;
}

template <class T>
NN_INLINE int64_t element_count(const Volume<T>& volume) {
  return volume.size[0] * volume.size[1] * volume.size[2] * volume.size[3] * volume.size[4];
}

// Calls body(cell, weight) for each tap of a bin. Taps of no weight are skipped, so that they read nothing.
template <class A, class Body>
__device__ __forceinline__ void for_taps(const Axis<A>& axis, int bin, const Body& body) {
  for (int sample = axis.first(bin), last = axis.last(bin); sample < last; ++sample) {
    const Taps<A> taps = axis.taps(bin, sample);
    if (taps.low_weight != A(0)) body(taps.low, taps.low_weight);
    if (taps.high_weight != A(0)) body(taps.high, taps.high_weight);
  }
}

// The weighted sum of value(cell) over a bin. Nested an axis at a time, sums stay short and so exact.
template <class A, class Value>
__device__ __forceinline__ A average(const Axis<A>& axis, int bin, const Value& value) {
  A sum = 0;
  for_taps(axis, bin, [&](int cell, A weight) { sum += weight * value(cell); });
  return sum;
}

template <class T, class A>
__global__ void __launch_bounds__(kThreads, 1)
    pool_kernel(Volume<const T> input, const A* __restrict__ rois, Volume<T> output, Pooling pooling) {
  for (int64_t index = first_item(); index < element_count(output); index += item_step()) {
    const Place place = place_of(index, output, output.stride[1] == 1);
    const A* roi = rois + 7 * place.item;
    const int64_t batch = batch_of(roi, input.size[0], pooling);
    A sum = A(NAN);
    if (batch >= 0) {
      const Axes<A> axes(roi, input, output, pooling);
      sum = average(axes.z, place.z, [&](int z) {
        return average(axes.y, place.y, [&](int y) {
          const T* row = input.at(batch, z, y, 0) + place.channel * input.stride[1];
          return average(axes.x, place.x, [&](int x) { return A(row[x * input.stride[4]]); });
        });
      });
    }
    output.data[index] = T(sum);
  }
}

template <class T, class A>
__global__ void __launch_bounds__(kThreads, 1)
    scatter_kernel(Volume<const T> grad, const A* __restrict__ rois, Volume<A> sums, Pooling pooling) {
  for (int64_t index = first_item(); index < element_count(grad); index += item_step()) {
    const Place place = place_of(index, grad, true);
    const A* roi = rois + 7 * place.item;
    const int64_t batch = batch_of(roi, sums.size[0], pooling);
    if (batch < 0) continue;
    const A value = A(grad.at(place.item, place.z, place.y, place.x)[place.channel * grad.stride[1]]);
    const Axes<A> axes(roi, sums, grad, pooling);
    for_taps(axes.z, place.z, [&](int z, A z_weight) {
      for_taps(axes.y, place.y, [&](int y, A y_weight) {
        A* row = sums.at(batch, z, y, 0) + place.channel;
        const A share = value * z_weight * y_weight;
        for_taps(axes.x, place.x, [&](int x, A x_weight) { atomicAdd(row + x * sums.stride[4], share * x_weight); });
      });
    });
  }
}

// Calls body(bin, weight) for each bin that reads `cell`.
template <class A, class Body>
__device__ __forceinline__ void for_readers(const Axis<A>& axis, int bins, int cell, const Body& body) {
  for (int bin = 0; bin < bins; ++bin) {
    if (!axis.may_read(bin, bin + 1, cell)) continue;
    A total = 0;
    for_taps(axis, bin, [&](int tapped, A weight) { total += tapped == cell ? weight : A(0); });
    if (total != A(0)) body(bin, total);
  }
}

// The deterministic backward pass: each element gathers its own gradient, in the order of the RoIs.
template <class T, class A>
__global__ void __launch_bounds__(kThreads, 1)
    gather_kernel(Volume<const T> grad, const A* __restrict__ rois, Volume<A> sums, Pooling pooling) {
  const int d = int(grad.size[2]), h = int(grad.size[3]), w = int(grad.size[4]);
  for (int64_t index = first_item(); index < element_count(sums); index += item_step()) {
    const Place place = place_of(index, sums, true);
    A sum = 0;
    for (int64_t k = 0; k < grad.size[0]; ++k) {
      const A* roi = rois + 7 * k;
      if (roi[0] != A(place.item) || batch_of(roi, sums.size[0], pooling) != place.item) continue;
      const Axes<A> axes(roi, sums, grad, pooling);
      if (!axes.z.may_read(0, d, place.z) || !axes.y.may_read(0, h, place.y) || !axes.x.may_read(0, w, place.x)) continue;
      for_readers(axes.z, d, place.z, [&](int z, A z_weight) {
        for_readers(axes.y, h, place.y, [&](int y, A y_weight) {
          for_readers(axes.x, w, place.x, [&](int x, A x_weight) {
            sum += z_weight * y_weight * x_weight * A(grad.at(k, z, y, x)[place.channel * grad.stride[1]]);
          });
        });
      });
    }
    sums.data[index] = sum;
  }
}

}  // namespace nodulenet::cuda
