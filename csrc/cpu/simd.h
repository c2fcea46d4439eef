// Portable vectors (the GCC and Clang extension), and threads that pick AVX2 at run time.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/headeronly/util/BFloat16.h>

#include <cstdlib>
#include <cstring>

#include "../common/scalars.h"

namespace nodulenet::cpu {

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * kCount)));
};

template <class A>
constexpr int kLanes = 32 / sizeof(A);

template <class A>
using Vector = typename VectorOf<A, kLanes<A>>::type;

// `V` is Wide<T> or a vector of it, so that one body serves a loop and its tail.
template <class V, class T>
inline V load(const T* source) {
  V value;
  if constexpr (std::is_arithmetic_v<V>) {
    value = V(*source);
  } else if constexpr (std::is_arithmetic_v<T>) {
    std::memcpy(&value, source, sizeof value);
  } else if constexpr (std::is_same_v<T, c10::BFloat16>) {
    VectorOf<uint16_t, 8>::type bits;
    std::memcpy(&bits, source, sizeof bits);
    value = (V)(__builtin_convertvector(bits, VectorOf<uint32_t, 8>::type) << 16);
  } else {
    for (int lane = 0; lane < kLanes<float>; ++lane) value[lane] = float(source[lane]);
  }
  return value;
}

template <class V, class T>
inline void store(T* target, V value) {
  if constexpr (std::is_arithmetic_v<V>) {
    *target = T(value);
  } else if constexpr (std::is_arithmetic_v<T>) {
    std::memcpy(target, &value, sizeof value);
  } else if constexpr (std::is_same_v<T, c10::BFloat16>) {
    const auto bits = (VectorOf<uint32_t, 8>::type)value;
    const auto nearest_even = value == value ? (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 : bits * 0 + 0x7FC0;
    const auto narrow = __builtin_convertvector(nearest_even, VectorOf<uint16_t, 8>::type);
    std::memcpy(static_cast<void*>(target), &narrow, sizeof narrow);
  } else {
    for (int lane = 0; lane < kLanes<float>; ++lane) target[lane] = T(value[lane]);
  }
}

// Calls body(V{}, i) over [0, count): V is a vector while a whole one fits, then a scalar.
template <class A, class Body>
inline void for_lanes(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes<A> <= count; i += kLanes<A>) body(Vector<A>{}, i);
  for (; i < count; ++i) body(A{}, i);
}

// A running sum that takes vectors and scalars.
template <class A>
struct Sum {
  Vector<A> lanes{};
  A tail{};

  void add(Vector<A> value) { lanes += value; }
  void add(A value) { tail += value; }

  A total() const {
    typename VectorOf<A, kLanes<A> / 2>::type half[2];
    std::memcpy(half, &lanes, sizeof lanes);
    const auto folded = half[0] + half[1];
    if constexpr (kLanes<A> == 8) return tail + ((folded[0] + folded[2]) + (folded[1] + folded[3]));
    return tail + (folded[0] + folded[1]);
  }
};

#if defined(__x86_64__)
// Honours the variable that turns PyTorch's own AVX kernels off.
inline bool use_avx2() {
  static const bool chosen = [] {
    const char* capability = std::getenv("ATEN_CPU_CAPABILITY");
    if (capability && std::strcmp(capability, "default") == 0) return false;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  }();
  return chosen;
}

// `flatten` inlines the whole body here, so all of it is compiled a second time, for AVX2.
template <class Body>
__attribute__((target("avx2,fma"), flatten)) void run_avx2(const Body& body, int64_t begin, int64_t end) {
  body(begin, end);
}
#endif

template <class Body>
void parallel(int64_t count, int64_t grain, const Body& body) {
  torch::stable::parallel_for(0, count, greater<int64_t>(grain, 1), [&](int64_t begin, int64_t end) {
#if defined(__x86_64__)
    if (use_avx2()) return run_avx2(body, begin, end);
#endif
    body(begin, end);
  });
}

}  // namespace nodulenet::cpu
