// The overlap test of NMS. `V` is a scalar, or a vector of them on the CPU.
#pragma once

#include "scalars.h"

namespace nodulenet {

template <class V>
struct Box {
  V edge[6];  // z1, y1, x1, z2, y2, x2
  V volume;
};

template <class A>
NN_INLINE Box<A> load_box(const A* edges) {
  Box<A> box;
  box.volume = A(1);
  for (int i = 0; i < 6; ++i) box.edge[i] = edges[i];
  // In this order `greater` passes a NaN on, and a NaN volume fails every overlap test.
  for (int i = 0; i < 3; ++i) box.volume *= greater(A(0), edges[3 + i] - edges[i]);
  return box;
}

// IoU > threshold, with no division: empty boxes overlap nothing.
template <class V>
NN_INLINE auto overlaps(const Box<V>& a, const Box<V>& b, V threshold) {
  V side[3];
  for (int i = 0; i < 3; ++i) {
    side[i] = greater(lesser(a.edge[3 + i], b.edge[3 + i]) - greater(a.edge[i], b.edge[i]), V{});
  }
  const V shared = side[0] * side[1] * side[2];
  return shared > threshold * (a.volume + b.volume - shared);
}

}  // namespace nodulenet
