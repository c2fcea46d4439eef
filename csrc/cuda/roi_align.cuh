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

// Calls body(element of `features`, weight) for everything that one pooled element is made of.
template <class A, class Features, class Pooled, class Body>
__device__ __forceinline__ void for_sources(const A* roi, int64_t batch, const Place& place, const Features& features,
                                            const Pooled& pooled, const Pooling& pooling, const Body& body) {
  const Axis<A> depth = axis_of(roi, 0, features, pooled, pooling), height = axis_of(roi, 1, features, pooled, pooling),
                width = axis_of(roi, 2, features, pooled, pooling);
  for_taps(depth, place.z, [&](int z, A z_weight) {
    for_taps(height, place.y, [&](int y, A y_weight) {
      auto* row = features.at(batch, z, y, 0) + place.channel * features.stride[1];
      for_taps(width, place.x, [&](int x, A x_weight) { body(row + x * features.stride[4], z_weight * y_weight * x_weight); });
    });
  });
}

template <class T, class A>
__global__ void __launch_bounds__(kThreads, 1)
    pool_kernel(Volume<const T> input, const A* __restrict__ rois, Volume<T> output, Pooling pooling) {
  for (int64_t index = first_item(); index < element_count(output); index += item_step()) {
    const Place place = place_of(index, output, output.stride[1] == 1);
    const A* roi = rois + 7 * place.item;
    const int64_t batch = batch_of(roi, input.size[0], pooling);
    A sum = batch < 0 ? A(NAN) : A(0);
    if (batch >= 0) {
      for_sources(roi, batch, place, input, output, pooling, [&](const T* source, A weight) { sum += weight * A(*source); });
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
    for_sources(roi, batch, place, sums, grad, pooling, [&](A* target, A weight) { atomicAdd(target, weight * value); });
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
      const Axis<A> depth = axis_of(roi, 0, sums, grad, pooling), height = axis_of(roi, 1, sums, grad, pooling),
                    width = axis_of(roi, 2, sums, grad, pooling);
      if (!depth.may_read(0, d, place.z) || !height.may_read(0, h, place.y) || !width.may_read(0, w, place.x)) continue;
      for_readers(depth, d, place.z, [&](int z, A z_weight) {
        for_readers(height, h, place.y, [&](int y, A y_weight) {
          for_readers(width, w, place.x, [&](int x, A x_weight) {
            sum += z_weight * y_weight * x_weight * A(grad.at(k, z, y, x)[place.channel * grad.stride[1]]);
          });
        });
      });
    }
    sums.data[index] = sum;
  }
}

}  // namespace nodulenet::cuda
