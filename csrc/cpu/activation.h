// Activations with their derivatives. Forward saves the derivative, which shares the exponential,
// so that backward is a plain multiplication.
#pragma once

#include "simd.h"

namespace ehat {
namespace {

struct Activated {
  Vec value, slope;
};

// The normal tail comes from Abramowitz and Stegun 7.1.26, with an absolute error under 1e-7.
EHAT_INLINE Activated gelu(Vec x) {
  const Vec t = 1.f / (1.f + (0.3275911f * 0.70710678f) * (x < 0.f ? -x : x));
  const Vec bell = exp_nonpositive(-0.5f * x * x);
  Vec series = t * 1.061405429f - 1.453152027f;
  series = series * t + 1.421413741f;
  series = series * t - 0.284496736f;
  series = series * t + 0.254829592f;
  const Vec tail = 0.5f * series * t * bell;
  const Vec cdf = x < 0.f ? tail : 1.f - tail;
  return {x * cdf, cdf + x * bell * 0.39894228f};
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
EHAT_INLINE Activated gelu_tanh(Vec x) {
  constexpr float kLinear = 2 * 0.79788456f, kCubic = kLinear * 0.044715f;
  const Vec u = x * (kLinear + kCubic * x * x);
  const Vec small = exp_nonpositive(u < 0.f ? u : -u);
  const Vec larger = 1.f / (1.f + small), smaller = small * larger;
  const Vec gate = u < 0.f ? smaller : larger;
  return {x * gate, gate + x * larger * smaller * (kLinear + 3 * kCubic * x * x)};
}

EHAT_INLINE Activated silu(Vec x) {
  const Vec small = exp_nonpositive(x < 0.f ? x : -x);
  const Vec larger = 1.f / (1.f + small), smaller = small * larger;
  const Vec gate = x < 0.f ? smaller : larger;
  return {x * gate, gate + x * larger * smaller};
}

EHAT_INLINE Activated activate(Vec x, Activation activation) {
  if (activation == Activation::gelu) return gelu(x);
  if (activation == Activation::gelu_tanh) return gelu_tanh(x);
  if (activation == Activation::silu) return silu(x);
  return {x <= 0.f ? Vec{} : x, x <= 0.f ? Vec{} : splat(1)};
}

template <Activation kActivation>
void activate_row(float* values, float* slopes, Index cols) {
  for (Index col = 0; !slopes && col < cols; col += kLanes)
    store(values + col, activate(load(values + col), kActivation).value);
  for (Index col = 0; slopes && col < cols; col += kLanes) {
    const Activated activated = activate(load(values + col), kActivation);
    store(values + col, activated.value), store(slopes + col, activated.slope);
  }
}

// In place, on a row that is padded to whole vectors. `slopes` may be null.
void activate_row(Activation activation, float* values, float* slopes, Index cols) {
  if (activation == Activation::gelu) return activate_row<Activation::gelu>(values, slopes, cols);
  if (activation == Activation::gelu_tanh)
    return activate_row<Activation::gelu_tanh>(values, slopes, cols);
  if (activation == Activation::silu) return activate_row<Activation::silu>(values, slopes, cols);
  activate_row<Activation::relu>(values, slopes, cols);
}

}  // namespace
}  // namespace ehat
