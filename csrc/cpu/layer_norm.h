// LayerNorm on the CPU. Four rows go side by side, so that one row's chain of additions, or its
// square root, does not leave the processor idle.
#pragma once

#include <algorithm>
#include <vector>

#include "../common/layer_norm.h"
#include "simd.h"

namespace nodulenet::cpu {
NODULENET_BEGIN_KERNELS

constexpr int kRowGroup = 4;
constexpr int64_t kElementsPerTask = 16384;

// Weight and bias gradients are summed in a fixed number of parts, whatever the number of threads.
inline int64_t layer_norm_parts(int64_t rows) { return lesser<int64_t>(ceil_div(rows, 64), 64); }

// Compiles `body` apart for no activation and for ReLU; the others share one copy.
template <class Body>
void with_activation(Activation activation, const Body& body) {
  if (activation == Activation::kNone) return body(std::integral_constant<Activation, Activation::kNone>{});
  if (activation == Activation::kRelu) return body(std::integral_constant<Activation, Activation::kRelu>{});
  body(activation);
}

NODULENET_END_KERNELS
// Out of line, or every copy of the kernels would hold these slow functions again.
template <class A>
__attribute__((noinline)) void activate_each(Activation activation, A* x, const A* grad, size_t count) {
  for (size_t i = 0; i < count; ++i) x[i] = grad ? activate_backward(activation, x[i], grad[i]) : activate(activation, x[i]);
}
NODULENET_BEGIN_KERNELS

// The activation of `x`; or, given the gradient at its output, that at its input.
template <class A, class V>
inline V through(Activation activation, V x, const V* grad = nullptr) {
  if (activation == Activation::kNone) return grad ? *grad : x;
  if (activation == Activation::kRelu) return x <= V{} ? V{} : grad ? *grad : x;
  A lanes[2][sizeof(V) / sizeof(A)];
  store(lanes[0], x);
  store(lanes[1], grad ? *grad : x);
  activate_each(activation, lanes[0], grad ? lanes[1] : nullptr, sizeof(V) / sizeof(A));
  return load<V>(lanes[0]);
}

// Stands ones and zeros in for a missing weight and bias, to keep branches out of the loops.
template <class T>
struct Affine {
  std::vector<Wide<T>> ones, zeros;
  Rows<T> rows;

  explicit Affine(const Rows<T>& given)
      : ones(given.weight ? 0 : given.width, 1), zeros(given.bias ? 0 : given.width, 0), rows(given) {
    if (!rows.weight) rows.weight = ones.data();
    if (!rows.bias) rows.bias = zeros.data();
  }
};

// Calls body(first row, number of rows as a constant) over [begin, end).
template <class Body>
inline void for_groups(int64_t begin, int64_t end, const Body& body) {
  for (; begin + kRowGroup <= end; begin += kRowGroup) body(begin, std::integral_constant<int, kRowGroup>{});
  for (; begin < end; ++begin) body(begin, std::integral_constant<int, 1>{});
}

// The backward passes touch memory in bursts, which the processor's own prefetching follows badly.
template <class T>
inline void prefetch_ahead(const T* place) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(place) + 4096));
}

template <int kRows, class Body>
inline void for_rows(const Body& body) {
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) body(r);
}

// Values are taken relative to their row's first, which keeps the statistics exact at a large mean.
template <class T, int kRows, int kBytes, class A = Wide<T>>
struct Group {
  const T* input;
  const A *weight, *bias;
  int64_t width;
  A pivot[kRows], offset[kRows] = {}, rstd[kRows] = {};

  Group(const Rows<T>& rows, int64_t first)
      : input(rows.input + first * rows.width), weight(rows.weight), bias(rows.bias), width(rows.width) {
    for_rows<kRows>([&](int r) { pivot[r] = A(input[r * width]); });
  }

  // Calls body(V{}, row, column) for every element.
  template <class Body>
  void for_elements(const Body& body) const {
    for_lanes<A, kBytes>(width, [&](auto v, int64_t i) { for_rows<kRows>([&](int r) { body(v, r, i); }); });
  }

  // Stores body(V{}, row, column) for every element. All rows are read before any is written, since a load waits for an
  // earlier store a multiple of 4 KB away, and the heap often puts the output just there.
  template <class Body>
  void fill(T* output, const Body& body) const {
    for_lanes<A, kBytes>(width, [&](auto v, int64_t i) {
      decltype(v) values[kRows];
      for_rows<kRows>([&](int r) { values[r] = body(v, r, i); });
      for_rows<kRows>([&](int r) { store(output + r * width + i, values[r]); });
    });
  }

  template <class V>
  V centred(int r, int64_t i) const {
    return load<V>(input + r * width + i) - pivot[r] - offset[r];
  }

  template <class V>
  V normalised(int r, int64_t i) const {
    return (load<V>(input + r * width + i) - pivot[r]) * rstd[r] - offset[r] * rstd[r];
  }

  template <class V>
  V affine(V normal, int64_t i) const {
    return normal * load<V>(weight + i) + load<V>(bias + i);
  }

  template <class V, class Kind>
  Element<V> element(const T* grad, int r, int64_t i, Kind activation) const {
    const V normal = normalised<V>(r, i), incoming = load<V>(grad + r * width + i);
    return {normal, through<A>(activation, affine(normal, i), &incoming)};
  }
};

template <int kRows, int kBytes, class T, class Kind, class A = Wide<T>>
inline void normalise_group(const Rows<T>& rows, int64_t first, T* output, A eps, Kind activation) {
  Group<T, kRows, kBytes> group(rows, first);
  const A share = A(1) / A(group.width);
  Sum<A, kBytes> sums[kRows], squares[kRows];
  group.for_elements([&](auto v, int r, int64_t i) { sums[r].add(group.template centred<decltype(v)>(r, i)); });
  for_rows<kRows>([&](int r) { group.offset[r] = sums[r].total() * share; });
  group.for_elements([&](auto v, int r, int64_t i) {
    v = group.template centred<decltype(v)>(r, i);
    squares[r].add(v * v);
  });
  for_rows<kRows>([&](int r) { group.rstd[r] = A(1) / std::sqrt(squares[r].total() * share + eps); });
  group.fill(output + first * group.width, [&](auto v, int r, int64_t i) {
    return through<A>(activation, group.affine(group.template normalised<decltype(v)>(r, i), i));
  });
  if (!rows.offset) return;
  for_rows<kRows>([&](int r) { rows.offset[first + r] = group.offset[r], rows.rstd[first + r] = group.rstd[r]; });
}

template <class T>
void layer_norm_forward(const Rows<T>& given, T* output, Wide<T> eps) {
  const Affine<T> affine(given);
  with_activation(given.activation, [&](auto activation) {
    const int64_t groups = ceil_div(given.count, kRowGroup), grain = kElementsPerTask / (kRowGroup * given.width);
    parallel_rows<T>(groups, grain, given.width, [&](auto bytes, int64_t begin, int64_t end) {
      for_groups(begin * kRowGroup, lesser(end * kRowGroup, given.count), [&](int64_t first, auto count) {
        normalise_group<decltype(count)::value, decltype(bytes)::value>(affine.rows, first, output, eps, activation);
      });
    });
  });
}

template <class T, int kRows, int kBytes, class Kind, class A = Wide<T>>
inline void input_gradient(const Group<T, kRows, kBytes>& group, const T* grad, T* result, Kind activation) {
  Sum<A, kBytes> plain[kRows], weighted[kRows];
  group.for_elements([&](auto v, int r, int64_t i) {
    const auto element = group.template element<decltype(v)>(grad, r, i, activation);
    v = element.grad * load<decltype(v)>(group.weight + i);
    plain[r].add(v);
    prefetch_ahead(result + r * group.width + i);
    weighted[r].add(v * element.normal);
  });
  const A share = A(1) / A(group.width);
  A level[kRows], slope[kRows];
  for_rows<kRows>([&](int r) { level[r] = plain[r].total() * share, slope[r] = weighted[r].total() * share; });
  group.fill(result, [&](auto v, int r, int64_t i) {
    const auto element = group.template element<decltype(v)>(grad, r, i, activation);
    v = element.grad * load<decltype(v)>(group.weight + i) - level[r] - element.normal * slope[r];
    prefetch_ahead(grad + r * group.width + i);
    prefetch_ahead(group.input + r * group.width + i);
    return v * group.rstd[r];
  });
}

// Adds to `sums`: the weight's gradient, then the bias's.
template <class T, int kRows, int kBytes, class Kind, class A = Wide<T>>
inline void parameter_gradient(const Group<T, kRows, kBytes>& group, const T* grad, A* sums, Kind activation) {
  for_lanes<A, kBytes>(group.width, [&](auto v, int64_t i) {
    using V = decltype(v);
    V weight{}, bias{};
    for_rows<kRows>([&](int r) {
      const auto element = group.template element<V>(grad, r, i, activation);
      weight += element.grad * element.normal;
      bias += element.grad;
    });
    store(sums + i, load<V>(sums + i) + weight);
    store(sums + group.width + i, load<V>(sums + group.width + i) + bias);
  });
}

// The two kernels take turns on each group of rows, while it is in the cache.
template <class T, class A = Wide<T>>
void layer_norm_backward(const Rows<T>& given, const T* grad, T* grad_input, A* grad_weight, A* grad_bias, A* partial) {
  const Affine<T> affine(given);
  const int64_t width = given.width, parts = layer_norm_parts(given.count);
  with_activation(given.activation, [&](auto activation) {
    parallel_rows<T>(parts, kElementsPerTask / (64 * width), width, [&](auto bytes, int64_t begin, int64_t end) {
      std::vector<A> sums(2 * width);  // apart from `partial`, whose cache lines the threads share
      for (int64_t part = begin; part < end; ++part) {
        std::fill(sums.begin(), sums.end(), A(0));
        for_groups(given.count * part / parts, given.count * (part + 1) / parts, [&](int64_t first, auto count) {
          Group<T, decltype(count)::value, decltype(bytes)::value> group(affine.rows, first);
          for (int r = 0; r < count; ++r) group.offset[r] = given.offset[first + r], group.rstd[r] = given.rstd[first + r];
          if (grad_input) input_gradient(group, grad + first * width, grad_input + first * width, activation);
          if (grad_weight) parameter_gradient(group, grad + first * width, sums.data(), activation);
        });
        if (grad_weight) std::copy(sums.begin(), sums.end(), partial + 2 * width * part);
      }
    });
  });
  if (!grad_weight) return;
  std::fill_n(grad_weight, width, A(0));
  std::fill_n(grad_bias, width, A(0));
  for (const A* sums = partial; sums < partial + 2 * width * parts; sums += 2 * width) {
    for (int64_t i = 0; i < width; ++i) grad_weight[i] += sums[i], grad_bias[i] += sums[width + i];
  }
}

NODULENET_END_KERNELS
}  // namespace nodulenet::cpu
