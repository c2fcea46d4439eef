// Scalar types and small arithmetic, for host and device code alike.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define NN_INLINE __host__ __device__ __forceinline__
#else
#define NN_INLINE inline
#endif

namespace nodulenet {

// The type that arithmetic runs in: half precision is for storage only.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
NN_INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
NN_INLINE T greater(T a, T b) {
  return a > b ? a : b;
}

NN_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace nodulenet
