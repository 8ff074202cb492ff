// Moves vectors between registers, where they are always fp32, and matrices of any dtype.
#pragma once

#include "simd.h"

namespace ehat {
namespace {

EHAT_INLINE Bits widen_bits(HalfBits half) {
#if EHAT_LANES == 16
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)half);
#elif EHAT_LANES == 8
  return (Bits)_mm256_cvtepu16_epi32((__m128i)half);
#else
  return __builtin_convertvector(half, Bits);
#endif
}

EHAT_INLINE Vec from_bf16(HalfBits half) { return (Vec)(widen_bits(half) << 16); }

EHAT_INLINE HalfBits to_bf16(Vec value) {
#ifdef EHAT_BF16_DOT
  return (HalfBits)_mm512_cvtneps_pbh(value);
#else
  const Bits bits = (Bits)value;
  const Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(value == value ? nearest_even : Bits{} + 0x7fc0, HalfBits);
#endif
}

EHAT_INLINE Vec from_f16(HalfBits half) {
#if EHAT_LANES == 16
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)half);
#elif EHAT_LANES == 8
  return _mm256_cvtph_ps((__m128i)half);
#else
  const Bits bits = widen_bits(half);
  const Bits magnitude = (bits & 0x7fff) << 13;
  const Bits finite = (Bits)((Vec)magnitude * 0x1p112f);  // corrects the exponent's bias
  return (Vec)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000) << 16);
#endif
}

EHAT_INLINE HalfBits to_f16(Vec value) {
#if EHAT_LANES == 16
  return (HalfBits)_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT);
#elif EHAT_LANES == 8
  return (HalfBits)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#else
  const Bits bits = (Bits)value & 0x7fffffff;
  const Vec magnitude = (Vec)bits;
  const Bits normal = (bits - (112u << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  const Bits denormal = (Bits)(magnitude + 0.5f) - 0x3f000000;  // the addition does the rounding
  Bits half = magnitude < 0x1p-14f ? denormal : normal;
  half = magnitude >= 65520.f ? Bits{} + 0x7c00 : half;
  half = value == value ? half : Bits{} + 0x7e00;
  return __builtin_convertvector(half | ((Bits)value >> 16 & 0x8000), HalfBits);
#endif
}

// Reads `count` elements, or a whole vector if there are more. Other lanes are zero.
template <class Vector>
EHAT_INLINE Vector read(const char* source, Index count) {
  Vector value{};
  if (count >= kLanes) {
    std::memcpy(&value, source, sizeof value);
    return value;
  }
#if EHAT_LANES == 16
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof value == 64) return _mm512_maskz_loadu_ps(mask, source);
  if constexpr (sizeof value == 32) return (Vector)_mm256_maskz_loadu_epi16(mask, source);
#elif EHAT_LANES == 8
  if constexpr (sizeof value == 32) {
    const IntVec mask = lane_numbers() < static_cast<std::int32_t>(count);
    return _mm256_maskload_ps(reinterpret_cast<const float*>(source), (__m256i)mask);
  }
#endif
  Vector partial{};
  std::memcpy(&partial, source, count * sizeof value[0]);
  return partial;
}

template <class Vector>
EHAT_INLINE void write(char* target, Vector value, Index count) {
  if (count >= kLanes) return void(std::memcpy(target, &value, sizeof value));
#if EHAT_LANES == 16
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof value == 64) return _mm512_mask_storeu_ps(target, mask, value);
  if constexpr (sizeof value == 32) return _mm256_mask_storeu_epi16(target, mask, (__m256i)value);
#endif
  const Vector partial = value;
  std::memcpy(target, &partial, count * sizeof value[0]);
}

EHAT_INLINE Vec load(const char* source, DType dtype, Index count) {
  if (dtype == DType::f32) return read<Vec>(source, count);
  const auto half = read<HalfBits>(source, count);
  return dtype == DType::bf16 ? from_bf16(half) : from_f16(half);
}

__attribute__((noinline)) Vec gather(const char* source, DType dtype, Index stride, Index count) {
  char elements[sizeof(Vec)] = {};
  const Index size = size_of(dtype);
  for (Index lane = 0; lane < std::min(count, kLanes); ++lane)
    std::memcpy(elements + lane * size, source + lane * stride * size, size);
  return load(elements, dtype, kLanes);
}

// The vector that starts at (row, col), which must lie inside. Lanes past the row's end are zero.
EHAT_INLINE Vec load(const Matrix& m, Index row, Index col) {
  if (m.col_stride != 1) return gather(m.at(row, col), m.dtype, m.col_stride, m.cols - col);
  return load(m.at(row, col), m.dtype, m.cols - col);
}

EHAT_INLINE void store(const Matrix& m, Index row, Index col, Vec value) {
  char* target = m.at(row, col);
  if (m.dtype == DType::f32) return write(target, value, m.cols - col);
  write(target, m.dtype == DType::bf16 ? to_bf16(value) : to_f16(value), m.cols - col);
}

// Calls use(col, vector) along a row. Choosing the dtype only once keeps the loops short.
template <class Use>
EHAT_INLINE void read_row(const Matrix m, Index row, Use use) {
  const char* const source = m.at(row, 0);
  Index col = 0;
  if (m.dtype == DType::f32 && m.col_stride == 1) {
    for (; col + kLanes <= m.cols; col += kLanes) use(col, read<Vec>(source + 4 * col, kLanes));
  } else if (m.dtype == DType::bf16 && m.col_stride == 1) {
    for (; col + kLanes <= m.cols; col += kLanes)
      use(col, from_bf16(read<HalfBits>(source + 2 * col, kLanes)));
  }
  for (; col < m.cols; col += kLanes) use(col, load(m, row, col));
}

// Likewise writes vector_at(col) along a row.
template <class VectorAt>
EHAT_INLINE void write_row(const Matrix m, Index row, VectorAt vector_at) {
  char* const target = m.at(row, 0);
  Index col = 0;
  if (m.dtype == DType::f32) {
    for (; col + kLanes <= m.cols; col += kLanes) write(target + 4 * col, vector_at(col), kLanes);
  } else if (m.dtype == DType::bf16) {
    for (; col + kLanes <= m.cols; col += kLanes)
      write(target + 2 * col, to_bf16(vector_at(col)), kLanes);
  }
  for (; col < m.cols; col += kLanes) store(m, row, col, vector_at(col));
}

// Widens a row into `target`, which is padded with zeros to whole vectors.
EHAT_INLINE void load_row(const Matrix m, Index row, float* target, float factor = 1) {
  read_row(m, row, [=](Index col, Vec x) EHAT_INLINED { store(target + col, x * factor); });
}

EHAT_INLINE void add_row(const Matrix m, Index row, float* sums) {
  read_row(m, row, [=](Index col, Vec x) EHAT_INLINED { store(sums + col, load(sums + col) + x); });
}

EHAT_INLINE void store_row(const Matrix m, Index row, const float* source, float factor = 1) {
  write_row(m, row, [=](Index col) EHAT_INLINED { return load(source + col) * factor; });
}

// Calls body(first, last) on runs of rows that are each worth handing to a thread.
template <class Body>
void for_row_runs(const Matrix& m, int threads, Body body) {
  const Index elements =
      std::clamp<Index>(m.rows * m.cols / std::max(threads, 1), 1 << 12, 1 << 15);
  const Index run = ceil_div(elements, std::max<Index>(m.cols, 1));
  parallel_for(ceil_div(m.rows, run), threads,
               [&](Index task) { body(task * run, std::min(m.rows, (task + 1) * run)); });
}

}  // namespace
}  // namespace ehat
