// The vector type of this instruction set, and arithmetic on it.
#pragma once

#define EHAT_INLINED __attribute__((always_inline))  // for a lambda
#define EHAT_INLINE inline EHAT_INLINED
#define EHAT_UNROLL _Pragma("GCC unroll 32")

namespace ehat {
namespace {

constexpr Index kLanes = EHAT_LANES;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfBits = std::uint16_t __attribute__((vector_size(2 * kLanes)));

EHAT_INLINE Vec splat(float value) {
#if EHAT_LANES == 16
  return _mm512_set1_ps(value);  // never arithmetic: the float may be a pair of bf16
#else
  return value - Vec{};
#endif
}

EHAT_INLINE Vec load(const float* source) {
  Vec value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

EHAT_INLINE void store(float* target, Vec value) { std::memcpy(target, &value, sizeof value); }

EHAT_INLINE IntVec lane_numbers() {
  constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  IntVec numbers;
  std::memcpy(&numbers, kNumbers, sizeof numbers);
  return numbers;
}

// Zeroes the lanes from `count` on.
EHAT_INLINE Vec first_lanes(Vec value, Index count) {
  return lane_numbers() < static_cast<std::int32_t>(std::min(count, kLanes)) ? value : Vec{};
}

EHAT_INLINE float sum_lanes(Vec value) {
  EHAT_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    EHAT_UNROLL for (int lane = 0; lane < half; ++lane) value[lane] += value[lane + half];
  }
  return value[0];
}

EHAT_INLINE bool all_zero(Vec value) {
  const Bits magnitude = (Bits)value << 1;
  std::uint32_t any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= magnitude[lane];
  return any == 0;
}

EHAT_INLINE Vec sqrt(Vec value) {
#if EHAT_LANES == 16
  return _mm512_maskz_sqrt_ps(0xffff, value);
#elif EHAT_LANES == 8
  return _mm256_sqrt_ps(value);
#else
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = __builtin_sqrtf(value[lane]);
  return value;
#endif
}

// exp(x) for x <= 0, to about one unit in the last place. Denormal results are 0; NaN stays NaN.
EHAT_INLINE Vec exp_nonpositive(Vec x) {
  constexpr float kRounder = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  const Vec shifted = x * 1.44269504f + kRounder;
  const Vec power = shifted - kRounder;
  const Vec r = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2 in two parts
  Vec series = r * (1.f / 5040) + 1.f / 720;
  series = series * r + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  const Vec two_to_power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -87.f ? Vec{} : series * two_to_power;
}

// Of the lanes whose number has bit kBit, a's are exchanged with b's lanes that lack it.
template <int kBit, int... kLane>
EHAT_INLINE void exchange(Vec& a, Vec& b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
#define EHAT_SHUFFLE(index) __builtin_shufflevector(a, b, (index)...)
#else
#define EHAT_SHUFFLE(index) __builtin_shuffle(a, b, IntVec{(index)...})
#endif
  const Vec low = EHAT_SHUFFLE(kLane & kBit ? EHAT_LANES + kLane - kBit : kLane);
  b = EHAT_SHUFFLE(kLane & kBit ? EHAT_LANES + kLane : kLane + kBit);
  a = low;
#undef EHAT_SHUFFLE
}

template <int kBit = 1>
EHAT_INLINE void transpose(Vec (&tile)[kLanes]) {
  if constexpr (kBit < kLanes) {
    EHAT_UNROLL for (int row = 0; row < kLanes; ++row) {
      if (row & kBit) continue;
      exchange<kBit>(tile[row], tile[row + kBit], std::make_integer_sequence<int, kLanes>{});
    }
    transpose<2 * kBit>(tile);
  }
}

}  // namespace
}  // namespace ehat
