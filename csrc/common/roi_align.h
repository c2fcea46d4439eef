// Where ROIAlign samples. The border rules are torchvision's, applied to each axis.
#pragma once

#include "scalars.h"

namespace nodulenet {

// Beyond this, float32 cannot place a sample to an eighth of a cell.
constexpr int kMaxCoordinate = 1 << 20;
constexpr int kMaxSamplingRatio = 64;
// A sample exactly on the border counts, however a back end rounds its position.
constexpr double kBorderSlack = 1e-4;

// A five-dimensional tensor, N, C, D, H, W, with any strides.
template <class T>
struct Volume {
  T* data;
  int64_t size[5];
  int64_t stride[5];

  NN_INLINE T* at(int64_t n, int64_t z, int64_t y, int64_t x) const {
    return data + n * stride[0] + z * stride[2] + y * stride[3] + x * stride[4];
  }
};

struct Pooling {
  double spatial_scale;
  int sampling_ratio;
  bool aligned;
};

// One sample's two neighbours. Both weights are zero outside the volume.
template <class A>
struct Taps {
  int low, high;
  A low_weight, high_weight;
};

// The samples of one RoI along one axis.
template <class A>
struct Axis {
  A start, bin, step;
  int samples, size;

  NN_INLINE Axis(A from, A to, int64_t bins, int64_t cells, const Pooling& pooling) {
    const A scale = A(pooling.spatial_scale);
    // Subtracting first keeps a fused multiply-add from changing the adaptive sample count.
    const A length = (to - from) * scale;
    start = from * scale - (pooling.aligned ? A(0.5) : A(0));
    bin = (pooling.aligned ? length : greater(length, A(1))) / A(bins);
    samples = pooling.sampling_ratio > 0 ? pooling.sampling_ratio : greater(int(std::ceil(bin)), 0);
    step = bin / A(greater(samples, 1));
    size = int(cells);
  }

  // Samples outside [first, last) miss the volume, so a huge box costs no more than the volume.
  NN_INLINE int first(int index) const { return is_dense() ? nearest(index, A(-2)) : 0; }
  NN_INLINE int last(int index) const { return is_dense() ? lesser(nearest(index, A(size + 2)) + 1, samples) : samples; }

  // The weights include the division by the number of samples.
  NN_INLINE Taps<A> taps(int index, int sample) const {
    const A position = start + A(index) * bin + (A(sample) + A(0.5)) * step;
    if (position < A(-1 - kBorderSlack) || position > A(size) + A(kBorderSlack)) return {0, 0, A(0), A(0)};
    const A inside = lesser(greater(position, A(0)), A(size - 1));
    const int low = lesser(int(inside), size - 1);
    const A fraction = inside - A(low);
    return {low, lesser(low + 1, size - 1), (A(1) - fraction) / A(samples), fraction / A(samples)};
  }

  // False only if no bin in [from, to) has a tap on `cell`.
  NN_INLINE bool may_read(int from, int to, int cell) const {
    const A one = start + A(from) * bin, other = start + A(to) * bin;
    return A(cell) > lesser(one, other) - A(1.5) && A(cell) < greater(one, other) + A(1.5);
  }

 private:
  NN_INLINE bool is_dense() const { return samples > 2 && step > A(0.5); }

  NN_INLINE int nearest(int index, A position) const {
    return int(lesser(greater((position - start - A(index) * bin) / step, A(0)), A(samples)));
  }
};

// The batch index of a RoI, or -1 if the RoI is invalid. NaN fails every comparison here.
template <class A>
NN_INLINE int64_t batch_of(const A* roi, int64_t batch_size, const Pooling& pooling) {
  bool valid = roi[0] >= A(0) && roi[0] < A(batch_size) && roi[0] == std::floor(roi[0]);
  for (int i = 1; i < 7; ++i) valid = valid && std::fabs(roi[i] * A(pooling.spatial_scale)) <= A(kMaxCoordinate);
  return valid ? int64_t(roi[0]) : -1;
}

// The samples of a valid RoI.
template <class A>
struct Axes {
  Axis<A> z, y, x;

  template <class Features, class Pooled>
  NN_INLINE Axes(const A* roi, const Features& features, const Pooled& pooled, const Pooling& pooling)
      : z(roi[1], roi[4], pooled.size[2], features.size[2], pooling),
        y(roi[2], roi[5], pooled.size[3], features.size[3], pooling),
        x(roi[3], roi[6], pooled.size[4], features.size[4], pooling) {}
};

}  // namespace nodulenet
