// The kernels for AVX-512 with bf16, on plain loops in place of its instructions. So their tiles,
// masks and packing can be checked on a processor that lacks them.
#include <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstring>

namespace emulated {

template <class Element, int kCount>
using Lanes __attribute__((vector_size(sizeof(Element) * kCount))) = Element;
using Floats = Lanes<float, 16>;
using Words = Lanes<std::uint32_t, 16>;
using Halves = Lanes<std::uint16_t, 16>;
using Pairs = Lanes<std::uint16_t, 32>;

template <class Vector, class Lane>
Vector each(Lane lane) {
  Vector out{};
  for (unsigned i = 0; i < sizeof out / sizeof out[0]; ++i) out[i] = lane(i);
  return out;
}

inline void copy_masked(void* target, const void* source, unsigned mask, int size) {
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) std::memcpy((char*)target + i * size, (const char*)source + i * size, size);
  }
}

template <class Vector>
Vector load(unsigned mask, const void* source) {
  Vector out{};
  return copy_masked(&out, source, mask, sizeof out / 16), out;
}

template <class Vector>
void store(void* target, unsigned mask, Vector value) {
  copy_masked(target, &value, mask, sizeof value / 16);
}

inline Floats repeated(float x) {
  return each<Floats>([&](int) { return x; });
}

inline Floats roots(unsigned, Floats x) {
  return each<Floats>([&](int i) { return std::sqrt(x[i]); });
}

inline Words widened(unsigned, __m256i x) { return __builtin_convertvector((Halves)x, Words); }

inline Floats from_f16(unsigned, __m256i x) {
  return each<Floats>([&](int i) { return _cvtsh_ss(((Halves)x)[i]); });
}

inline Halves to_f16(unsigned, Floats x, int) {
  return each<Halves>([&](int i) { return _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT); });
}

inline Halves to_bf16(Floats x) {
  return each<Halves>([&](int i) {
    const std::uint32_t bits = ((Words)x)[i];
    return std::isnan(x[i]) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  });
}

inline Pairs both_to_bf16(Floats high, Floats low) {
  const Halves halves[] = {to_bf16(low), to_bf16(high)};
  return each<Pairs>([&](int i) { return halves[i / 16][i % 16]; });
}

inline Pairs permuted(__m512i order, __m512i x) {
  return each<Pairs>([&](int i) { return ((Pairs)x)[((Pairs)order)[i] % 32]; });
}

inline Floats dot(Floats sum, __m512bh a, __m512bh b) {
  sum += (Floats)((Words)a & 0xffff0000) * (Floats)((Words)b & 0xffff0000);
  return sum + (Floats)((Words)a << 16) * (Floats)((Words)b << 16);
}

}  // namespace emulated

#define _mm512_set1_ps emulated::repeated
#define _mm512_maskz_sqrt_ps emulated::roots
#define _mm512_maskz_loadu_ps emulated::load<emulated::Floats>
#define _mm256_maskz_loadu_epi16 emulated::load<emulated::Halves>
#define _mm512_mask_storeu_ps emulated::store
#define _mm256_mask_storeu_epi16 emulated::store
#define _mm512_maskz_cvtepu16_epi32 emulated::widened
#define _mm512_maskz_cvtph_ps emulated::from_f16
#define _mm512_maskz_cvtps_ph emulated::to_f16
#define _mm512_cvtneps_pbh emulated::to_bf16
#define _mm512_cvtne2ps_pbh emulated::both_to_bf16
#define _mm512_permutexvar_epi16 emulated::permuted
#define _mm512_dpbf16_ps emulated::dot

#define EHAT_LANES 16
#define EHAT_TABLE kEmulatedKernels
#define EHAT_BF16_DOT
#include "../../csrc/cpu/api.h"
namespace ehat {
extern const Kernels kEmulatedKernels;
}
#include "../../csrc/cpu/kernels.h"
