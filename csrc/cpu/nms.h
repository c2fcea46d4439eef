// Greedy NMS on the CPU. Boxes go in blocks: threads test a block against all that was kept before
// it, then one thread settles the block's survivors among themselves.
#pragma once

#include <vector>

#include "../common/nms.h"
#include "simd.h"

namespace nodulenet::cpu {
NODULENET_BEGIN_KERNELS

// The boxes kept so far, one a lane. Unused lanes hold empty boxes, which overlap nothing.
template <class A>
class KeptBoxes {
 public:
  explicit KeptBoxes(int64_t capacity) : values_(ceil_div(capacity, kLanes<A>) * kGroup, A(0)) {}

  int64_t size() const { return size_; }

  void add(const Box<A>& box) {
    A* lane = values_.data() + size_ / kLanes<A> * kGroup + size_ % kLanes<A>;
    for (int i = 0; i < 6; ++i) lane[i * kLanes<A>] = box.edge[i];
    lane[6 * kLanes<A>] = box.volume;
    ++size_;
  }

  // Whether a kept box, from the `first` on, overlaps this one.
  bool suppress(const Box<A>& box, A threshold, int64_t first) const {
    using V = Vector<A>;
    Box<V> candidate, kept;
    for (int i = 0; i < 6; ++i) candidate.edge[i] = V{} + box.edge[i];
    candidate.volume = V{} + box.volume;
    const int64_t groups = ceil_div(size_, kLanes<A>);
    for (int64_t group = first / kLanes<A>; group < groups;) {
      decltype(V{} > V{}) hit{};
      for (const int64_t pause = lesser(group + 16, groups); group < pause; ++group) {
        const A* values = values_.data() + group * kGroup;
        for (int i = 0; i < 6; ++i) kept.edge[i] = load<V>(values + i * kLanes<A>);
        kept.volume = load<V>(values + 6 * kLanes<A>);
        hit |= overlaps(kept, candidate, V{} + threshold);
      }
      for (int lane = 0; lane < kLanes<A>; ++lane) {
        if (hit[lane]) return true;
      }
    }
    return false;
  }

 private:
  static constexpr int64_t kGroup = 7 * kLanes<A>;
  std::vector<A> values_;
  int64_t size_ = 0;
};

template <class A>
void nms(const A* boxes, int64_t count, A threshold, bool* keep) {
  constexpr int64_t kBlock = 256;
  KeptBoxes<A> kept(count);
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t length = lesser(kBlock, count - first), earlier = kept.size();
    parallel(length, 32768 / (earlier + 1), [&](int64_t begin, int64_t end) {
      for (int64_t i = first + begin; i < first + end; ++i) keep[i] = !kept.suppress(load_box(boxes + 6 * i), threshold, 0);
    });
    parallel(1, 1, [&](int64_t, int64_t) {  // one task, for the choice of instruction set
      for (int64_t i = first; i < first + length; ++i) {
        const Box<A> box = load_box(boxes + 6 * i);
        keep[i] = keep[i] && !kept.suppress(box, threshold, earlier);
        if (keep[i]) kept.add(box);
      }
    });
  }
}

NODULENET_END_KERNELS
}  // namespace nodulenet::cpu
