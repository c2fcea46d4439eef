// LayerNorm's arguments, and the activations that can be fused into it.
#pragma once

#include "scalars.h"

namespace nodulenet {

// The order is that of `activation_code` in ops/layer_norm.py.
enum class Activation { kNone, kRelu, kSilu, kGelu, kCount };

// Contiguous rows. `weight` and `bias` may be null; so may the statistics, in the forward pass.
template <class T>
struct Rows {
  const T* input;
  const Wide<T>* weight;
  const Wide<T>* bias;
  Wide<T>* offset;  // the mean less the row's first value: unlike a large mean, this rounds well
  Wide<T>* rstd;
  int64_t count, width;
  Activation activation;
};

// An element's normalised value, and its gradient before the activation.
template <class V>
struct Element {
  V normal, grad;
};

template <class A>
NN_INLINE A normal_cdf(A x) {
  return A(0.5) * (A(1) + std::erf(x * A(0.7071067811865476)));
}

template <class A>
NN_INLINE A sigmoid(A x) {
  return A(1) / (A(1) + std::exp(-x));
}

template <class A>
NN_INLINE A activate(Activation activation, A x) {
  switch (activation) {
    case Activation::kRelu: return x < A(0) ? A(0) : x;
    case Activation::kSilu: return x * sigmoid(x);
    case Activation::kGelu: return x * normal_cdf(x);
    default: return x;
  }
}

// The gradient at the activation's input `x`, from the gradient at its output.
template <class A>
NN_INLINE A activate_backward(Activation activation, A x, A grad) {
  switch (activation) {
    case Activation::kRelu: return x <= A(0) ? A(0) : grad;
    case Activation::kSilu: return grad * sigmoid(x) * (A(1) + x * (A(1) - sigmoid(x)));
    case Activation::kGelu: return grad * (normal_cdf(x) + x * A(0.3989422804014327) * std::exp(A(-0.5) * x * x));
    default: return grad;
  }
}

}  // namespace nodulenet
