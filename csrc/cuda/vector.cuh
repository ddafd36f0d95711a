// Vectorized 16-byte loads and stores, with a scalar fallback for partial and unaligned vectors.
#pragma once

#include "launch.cuh"

namespace aggnn {

// Holds raw words, so that a load does not stall until its elements are used.
using Vector = uint4;

template <typename T>
constexpr int kVectorSize = sizeof(Vector) / sizeof(T);

AGGNN_DEVICE float get_nan() { return __int_as_float(0x7fffffff); }

template <typename T>
AGGNN_DEVICE bool can_vectorize(const T* address, int count) {
  return count >= kVectorSize<T> && reinterpret_cast<uintptr_t>(address) % sizeof(Vector) == 0;
}

// The two scalar fallbacks are not inlined, which keeps their code and registers out of the kernels' loops.
template <typename T>
__device__ __attribute__((noinline)) Vector load_elements(const T* source, int count) {
  T elements[kVectorSize<T>];
#pragma unroll
  for (int i = 0; i < kVectorSize<T>; ++i) elements[i] = i < count ? source[i] : T(0.0f);
  Vector vector;
  memcpy(&vector, elements, sizeof(vector));
  return vector;
}

template <typename T>
__device__ __attribute__((noinline)) void store_elements(T* destination, int count, Vector vector) {
  T elements[kVectorSize<T>];
  memcpy(elements, &vector, sizeof(vector));
#pragma unroll
  for (int i = 0; i < kVectorSize<T>; ++i) {
    if (i < count) destination[i] = elements[i];
  }
}

// Returns the first `count` elements at `source`, zero-padded. Reads nothing if count <= 0.
template <typename T>
AGGNN_DEVICE Vector load_vector(const T* source, int count) {
  const bool is_vectorized = can_vectorize(source, count);
  // Zeroed first: in an else branch, the lanes that read nothing would stall on the other lanes' load.
  Vector vector = {0, 0, 0, 0};
  if (!is_vectorized && count > 0) vector = load_elements(source, count);
  if (is_vectorized) vector = *reinterpret_cast<const Vector*>(source);
  return vector;
}

// Writes the first `count` elements of `vector`. Writes nothing if count <= 0.
template <typename T>
AGGNN_DEVICE void store_vector(T* destination, int count, Vector vector) {
  if (can_vectorize(destination, count)) {
    *reinterpret_cast<Vector*>(destination) = vector;
  } else if (count > 0) {
    store_elements(destination, count, vector);
  }
}

// Returns the vector that starts at `element` in shared memory, where rows are always aligned and complete.
template <typename T>
AGGNN_DEVICE Vector& view_as_vector(T& element) { return *reinterpret_cast<Vector*>(&element); }

// The elements of a vector of `T` in fp32, the type of all arithmetic.
template <typename T>
struct FloatVector {
  float x[kVectorSize<T>];

  AGGNN_DEVICE explicit FloatVector(float value = 0.0f) {
#pragma unroll
    for (int i = 0; i < kVectorSize<T>; ++i) x[i] = value;
  }

  // `source` is in shared memory, and must be 16-byte aligned.
  AGGNN_DEVICE explicit FloatVector(const float* source) {
#pragma unroll
    for (int i = 0; i < kVectorSize<T>; i += kVectorSize<float>) {
      const Vector part = *reinterpret_cast<const Vector*>(source + i);
      memcpy(x + i, &part, sizeof(part));
    }
  }

  AGGNN_DEVICE explicit FloatVector(Vector vector) {
    T elements[kVectorSize<T>];
    memcpy(elements, &vector, sizeof(vector));
#pragma unroll
    for (int i = 0; i < kVectorSize<T>; ++i) x[i] = float(elements[i]);
  }

  AGGNN_DEVICE void store_shared(float* destination) const {
#pragma unroll
    for (int i = 0; i < kVectorSize<T>; i += kVectorSize<float>) {
      Vector part;
      memcpy(&part, x + i, sizeof(part));
      view_as_vector(destination[i]) = part;
    }
  }

  AGGNN_DEVICE void add_scaled(float scale, const FloatVector& other) {
#pragma unroll
    for (int i = 0; i < kVectorSize<T>; ++i) x[i] += scale * other.x[i];
  }

  // Rounds the elements to `T`.
  AGGNN_DEVICE Vector to_vector() const {
    T elements[kVectorSize<T>];
#pragma unroll
    for (int i = 0; i < kVectorSize<T>; ++i) elements[i] = T(x[i]);
    Vector vector;
    memcpy(&vector, elements, sizeof(vector));
    return vector;
  }
};

}  // namespace aggnn
