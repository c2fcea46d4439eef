// Portable vectors (the GCC and Clang extension), and threads that pick the instruction set at run time.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/headeronly/util/BFloat16.h>

#include <cstdlib>
#include <cstring>

#include "../common/scalars.h"

// A kernel is compiled for an instruction set by being inlined into a function that has it as its target. GCC's
// `flatten` inlines to any depth, and Clang's only direct calls. So for Clang, every function between these two is,
// and every lambda so marked. GCC must not be told the same: it then stops flattening, and the kernel is 20 times slower.
#if defined(__clang__)
#define NODULENET_BEGIN_KERNELS _Pragma("clang attribute push(__attribute__((always_inline)), apply_to = function)")
#define NODULENET_END_KERNELS _Pragma("clang attribute pop")
#define NODULENET_KERNEL_LAMBDA __attribute__((always_inline))
#else
#define NODULENET_BEGIN_KERNELS
#define NODULENET_END_KERNELS
#define NODULENET_KERNEL_LAMBDA
#endif

namespace nodulenet::cpu {
NODULENET_BEGIN_KERNELS

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * kCount)));
};

template <class A, int kBytes = 32>
constexpr int kLanes = kBytes / sizeof(A);

template <class A, int kBytes = 32>
using Vector = typename VectorOf<A, kLanes<A, kBytes>>::type;

// `V` is Wide<T> or a vector of it, so that one body serves a loop and its tail.
template <class V, class T>
inline V load(const T* source) {
  V value;
  if constexpr (std::is_arithmetic_v<V>) {
    value = V(*source);
  } else if constexpr (std::is_arithmetic_v<T>) {
    std::memcpy(&value, source, sizeof value);
  } else if constexpr (std::is_same_v<T, c10::BFloat16>) {
    Vector<uint16_t, sizeof(V) / 2> bits;
    std::memcpy(&bits, source, sizeof bits);
    value = (V)(__builtin_convertvector(bits, Vector<uint32_t, sizeof(V)>) << 16);
  } else {
    for (int lane = 0; lane < kLanes<float, sizeof(V)>; ++lane) value[lane] = float(source[lane]);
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
    const auto bits = (Vector<uint32_t, sizeof(V)>)value;
    const auto nearest_even = value == value ? (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 : bits * 0 + 0x7FC0;
    const auto narrow = __builtin_convertvector(nearest_even, Vector<uint16_t, sizeof(V) / 2>);
    std::memcpy(static_cast<void*>(target), &narrow, sizeof narrow);
  } else {
    for (int lane = 0; lane < kLanes<float, sizeof(V)>; ++lane) target[lane] = T(value[lane]);
  }
}

// Calls body(V{}, i) over [0, count): V is a vector while a whole one fits, then a scalar.
template <class A, int kBytes = 32, class Body>
inline void for_lanes(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes<A, kBytes> <= count; i += kLanes<A, kBytes>) body(Vector<A, kBytes>{}, i);
  if constexpr (kBytes == 64) return;  // chosen only where nothing is left over
#pragma GCC unroll 1
  for (; i < count; ++i) body(A{}, i);
}

// A running sum that takes vectors and scalars.
template <class A, int kBytes>
struct Sum {
  Vector<A, kBytes> lanes{};

  void add(Vector<A, kBytes> value) { lanes += value; }
  void add(A value) { lanes += Vector<A, kBytes>{value}; }

  A total() const {
    if constexpr (kBytes > 16) {
      Vector<A, kBytes / 2> half[2];
      std::memcpy(half, &lanes, sizeof lanes);
      return Sum<A, kBytes / 2>{half[0] + half[1]}.total();
    } else if constexpr (kLanes<A, kBytes> == 4) {
      const auto pairs = lanes + Vector<A, kBytes>{lanes[2], lanes[3], lanes[2], lanes[3]};
      return pairs[0] + pairs[1];
    } else {
      return lanes[0] + lanes[1];
    }
  }
};

NODULENET_END_KERNELS

#if defined(__x86_64__)
enum class Instructions { kPortable, kAvx2, kAvx512 };

// Honours the variable that limits PyTorch's own kernels.
inline Instructions instructions() {
  static const Instructions chosen = [] {
    const char* limit = std::getenv("ATEN_CPU_CAPABILITY");
    const auto is = [&](const char* name) { return limit && std::strcmp(limit, name) == 0; };
    if (is("default") || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Instructions::kPortable;
    return is("avx2") || !__builtin_cpu_supports("avx512f") ? Instructions::kAvx2 : Instructions::kAvx512;
  }();
  return chosen;
}

// `flatten` inlines the whole body here, so all of it is compiled again, for that instruction set.
template <class Body>
__attribute__((target("avx2,fma"), flatten)) void run_avx2(const Body& body, int64_t begin, int64_t end) {
  body(begin, end);
}

template <class Body>
__attribute__((target("avx512f,fma"), flatten)) void run_avx512(const Body& body, int64_t begin, int64_t end) {
  body(std::integral_constant<int, 64>{}, begin, end);
}
#endif

template <class Body>
void parallel(int64_t count, int64_t grain, const Body& body) {
  torch::stable::parallel_for(0, count, greater<int64_t>(grain, 1), [&](int64_t begin, int64_t end) {
#if defined(__x86_64__)
    if (instructions() != Instructions::kPortable) return run_avx2(body, begin, end);
#endif
    body(begin, end);
  });
}

// Calls body(a vector's bytes as a constant, begin, end), with AVX-512 where its vectors fill a row of `width` exactly.
template <class T, class Body>
void parallel_rows(int64_t count, int64_t grain, [[maybe_unused]] int64_t width, const Body& body) {
#if defined(__x86_64__)
  if constexpr (std::is_same_v<T, float> || std::is_same_v<T, c10::BFloat16>) {
    if (instructions() == Instructions::kAvx512 && width % kLanes<float, 64> == 0) {
      const auto task = [&](int64_t begin, int64_t end) { run_avx512(body, begin, end); };
      return torch::stable::parallel_for(0, count, greater<int64_t>(grain, 1), task);
    }
  }
#endif
  parallel(count, grain, [&](int64_t begin, int64_t end) NODULENET_KERNEL_LAMBDA {
    body(std::integral_constant<int, 32>{}, begin, end);
  });
}

}  // namespace nodulenet::cpu
