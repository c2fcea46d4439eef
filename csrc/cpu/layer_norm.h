// LayerNorm on the CPU. Rows go in groups: all statistics first, then all outputs, so that the
// square root of one short row does not stall the next.
#pragma once

#include <algorithm>
#include <vector>

#include "../common/layer_norm.h"
#include "simd.h"

namespace nodulenet::cpu {

constexpr int64_t kRowGroup = 8;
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

template <class V>
inline V activate_lanes(Activation activation, V x) {
  if constexpr (std::is_arithmetic_v<V>) {
    return activate(activation, x);
  } else {
    if (activation == Activation::kNone) return x;
    if (activation == Activation::kRelu) return x < V{} ? V{} : x;
    for (size_t lane = 0; lane < sizeof x / sizeof x[0]; ++lane) x[lane] = activate(activation, +x[lane]);
    return x;
  }
}

template <class V>
inline V activate_lanes_backward(Activation activation, V x, V grad) {
  if constexpr (std::is_arithmetic_v<V>) {
    return activate_backward(activation, x, grad);
  } else {
    if (activation == Activation::kNone) return grad;
    if (activation == Activation::kRelu) return x <= V{} ? V{} : grad;
    for (size_t lane = 0; lane < sizeof x / sizeof x[0]; ++lane) {
      grad[lane] = activate_backward(activation, +x[lane], +grad[lane]);
    }
    return grad;
  }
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

template <class T, class Kind, class A = Wide<T>>
inline void normalise_group(const Rows<T> rows, int64_t first, int64_t count, T* output, A eps, Kind activation) {
  const int64_t width = rows.width;
  const A share = A(1) / A(width);
  // Values are taken relative to the row's first, which keeps the statistics exact at a large mean.
  A pivot[kRowGroup], offset[kRowGroup], rstd[kRowGroup] = {};
  for (int64_t r = 0; r < count; ++r) {
    const T* x = rows.input + (first + r) * width;
    Sum<A> sum;
    pivot[r] = A(x[0]);
    for_lanes<A>(width, [&](auto v, int64_t i) { sum.add(load<decltype(v)>(x + i) - pivot[r]); });
    offset[r] = sum.total() * share;
  }
  for (int64_t r = 0; r < count; ++r) {
    const T* x = rows.input + (first + r) * width;
    Sum<A> squares;
    for_lanes<A>(width, [&](auto v, int64_t i) {
      v = load<decltype(v)>(x + i) - pivot[r] - offset[r];
      squares.add(v * v);
    });
    rstd[r] = squares.total();
  }
  for (A& value : rstd) value = A(1) / std::sqrt(value * share + eps);
  for (int64_t r = 0; r < count; ++r) {
    const int64_t at = (first + r) * width;
    for_lanes<A>(width, [&](auto v, int64_t i) {
      using V = decltype(v);
      const V normal = (load<V>(rows.input + at + i) - pivot[r] - offset[r]) * rstd[r];
      store(output + at + i, activate_lanes<V>(activation, normal * load<V>(rows.weight + i) + load<V>(rows.bias + i)));
    });
    if (rows.offset) rows.offset[first + r] = offset[r], rows.rstd[first + r] = rstd[r];
  }
}

template <class T>
void layer_norm_forward(const Rows<T>& given, T* output, Wide<T> eps) {
  const Affine<T> affine(given);
  with_activation(given.activation, [&](auto activation) {
    parallel(given.count, kElementsPerTask / given.width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; row += kRowGroup) {
        normalise_group(affine.rows, row, lesser(kRowGroup, end - row), output, eps, activation);
      }
    });
  });
}

template <class V, class T, class Kind>
inline Element<V> element_at(const Rows<T>& rows, const T* grad, int64_t row, int64_t i, Kind activation) {
  const int64_t at = row * rows.width + i;
  const V normal = (load<V>(rows.input + at) - Wide<T>(rows.input[at - i]) - rows.offset[row]) * rows.rstd[row];
  const V before = normal * load<V>(rows.weight + i) + load<V>(rows.bias + i);
  return {normal, activate_lanes_backward<V>(activation, before, load<V>(grad + at))};
}

template <class T, class Kind, class A = Wide<T>>
inline void input_gradient(const Rows<T> rows, const T* grad, int64_t first, int64_t count, T* result, Kind activation) {
  A level[kRowGroup], slope[kRowGroup];
  const A share = A(1) / A(rows.width);
  for (int64_t r = 0; r < count; ++r) {
    Sum<A> plain, weighted;
    for_lanes<A>(rows.width, [&](auto v, int64_t i) {
      const auto element = element_at<decltype(v)>(rows, grad, first + r, i, activation);
      v = element.grad * load<decltype(v)>(rows.weight + i);
      plain.add(v);
      weighted.add(v * element.normal);
    });
    level[r] = plain.total() * share;
    slope[r] = weighted.total() * share;
  }
  for (int64_t r = 0; r < count; ++r) {
    const A rstd = rows.rstd[first + r];
    for_lanes<A>(rows.width, [&](auto v, int64_t i) {
      const auto element = element_at<decltype(v)>(rows, grad, first + r, i, activation);
      v = element.grad * load<decltype(v)>(rows.weight + i) - level[r] - element.normal * slope[r];
      store(result + (first + r) * rows.width + i, v * rstd);
    });
  }
}

// Adds to `sums`: the weight's gradient, then the bias's.
template <class T, class Kind, class A = Wide<T>>
inline void parameter_gradient(const Rows<T> rows, const T* grad, int64_t first, int64_t count, A* sums,
                               Kind activation) {
  for_lanes<A>(rows.width, [&](auto v, int64_t i) {
    using V = decltype(v);
    V weight{}, bias{};
    for (int64_t row = first; row < first + count; ++row) {
      const auto element = element_at<V>(rows, grad, row, i, activation);
      weight += element.grad * element.normal;
      bias += element.grad;
    }
    store(sums + i, load<V>(sums + i) + weight);
    store(sums + rows.width + i, load<V>(sums + rows.width + i) + bias);
  });
}

// The two kernels take turns on each group of rows, while it is in the cache.
template <class T, class A = Wide<T>>
void layer_norm_backward(const Rows<T>& given, const T* grad, T* grad_input, A* grad_weight, A* grad_bias, A* partial) {
  const Affine<T> affine(given);
  const int64_t width = given.width, parts = layer_norm_parts(given.count);
  with_activation(given.activation, [&](auto activation) {
    parallel(parts, kElementsPerTask / (64 * width), [&](int64_t begin, int64_t end) {
      std::vector<A> sums(2 * width);  // apart from `partial`, whose cache lines the threads share
      for (int64_t part = begin; part < end; ++part) {
        std::fill(sums.begin(), sums.end(), A(0));
        const int64_t last = given.count * (part + 1) / parts;
        for (int64_t row = given.count * part / parts; row < last; row += kRowGroup) {
          const int64_t count = lesser(kRowGroup, last - row);
          if (grad_input) input_gradient(affine.rows, grad, row, count, grad_input, activation);
          if (grad_weight) parameter_gradient(affine.rows, grad, row, count, sums.data(), activation);
        }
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

}  // namespace nodulenet::cpu
