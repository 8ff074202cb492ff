// The register tile at the heart of every matrix product, and the packing that feeds it.
//
// Packed operands are made of 32-bit words. A word is one float, or two bf16 that are neighbours
// along the depth (the summed dimension), so one set of loops serves both kinds of dot product.
#pragma once

#include "storage.h"

namespace ehat {
namespace {

struct Fp32Dot {
  static constexpr Index kPerWord = 1;
  static constexpr DType kDType = DType::f32;
  static constexpr float kOnes = 1;
  EHAT_INLINE static Vec add(Vec sum, Vec a, Vec b) { return sum + a * b; }
  EHAT_INLINE static Vec join(Vec first, Vec) { return first; }
  EHAT_INLINE static Vec interleave(Vec first, Vec) { return first; }
};

#ifdef EHAT_BF16_DOT
struct Bf16Dot {
  static constexpr Index kPerWord = 2;
  static constexpr DType kDType = DType::bf16;
  static constexpr float kOnes = 0x1.007fp0f;  // the bits 0x3f803f80
  EHAT_INLINE static Vec add(Vec sum, Vec a, Vec b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }
  EHAT_INLINE static Vec join(Vec first, Vec second) {
    return (Vec)_mm512_cvtne2ps_pbh(second, first);
  }
  EHAT_INLINE static Vec interleave(Vec first, Vec second) {
    const IntVec order = lane_numbers() * 0x10001 + (16 << 16);
    return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)join(first, second));
  }
};
#endif

constexpr Index kStepWords = 384, kLineWords = 16;
constexpr int kUnrolledWords = kLanes == 8 ? 8 : 2;  // a word takes only 6 cycles with 8 lanes

// The depth is cut into equal steps, so that the last one is not a stub.
template <class Dot>
Index step_words(Index depth) {
  const Index words = std::max<Index>(ceil_div(depth, Dot::kPerWord), 1);
  return round_up(ceil_div(words, ceil_div(words, kStepWords)), kLanes);
}

// The tile for columns that are a sentence's tokens: with 16 lanes, 64 of them fit one.
constexpr int kWideRows = 6, kWideVectors = kLanes == 16 ? 4 : 2;

// c[r][:] (+)= sum over w of a[r * a_row + w * a_step] * b[w * b_step + :]
struct TileOperands {
  const float* a;
  Index a_row, a_step;
  const float* b;
  Index b_step;
  float* c;
  Index c_row;
  Index words;
  bool accumulate;
};

// Multiplies kRows rows by `vectors` vectors of columns, at most kVectors. `meanwhile` is called
// once for every kRun words.
template <class Dot, int kRows, int kVectors, Index kRun = 0, class Meanwhile = std::nullptr_t>
EHAT_INLINE void multiply_tile(const TileOperands t, Index vectors, Meanwhile&& meanwhile = {}) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors)
      return multiply_tile<Dot, kRows, kVectors - 1, kRun>(t, vectors, meanwhile);
  }
  Vec sums[kRows][kVectors];
  EHAT_UNROLL for (int r = 0; r < kRows; ++r) {
    EHAT_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = Vec{};
      __builtin_prefetch(t.c + r * t.c_row + v * kLanes, 1);
    }
  }
  const float *a = t.a, *b = t.b;
  const auto advance = [&](Index words) EHAT_INLINED {
#pragma GCC unroll kUnrolledWords
    for (Index w = 0; w < words; ++w, a += t.a_step, b += t.b_step) {
      Vec columns[kVectors];
      EHAT_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = load(b + v * kLanes);
      EHAT_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec word = splat(a[r * t.a_row]);
        EHAT_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = Dot::add(sums[r][v], word, columns[v]);
        }
      }
    }
  };
  Index left = t.words;
  if constexpr (kRun > 0) {
    for (; left >= kRun; left -= kRun) meanwhile(), advance(kRun);
  }
  advance(left);
  EHAT_UNROLL for (int r = 0; r < kRows; ++r) {
    EHAT_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* c = t.c + r * t.c_row + v * kLanes;
      store(c, t.accumulate ? sums[r][v] + load(c) : sums[r][v]);
    }
  }
}

// How the vectors of a square of kLanes lines by kLanes words run, for an operand [line][depth].
enum class Along { depth, lines };

// Reads a square from `source`, whose rows run the way of the vectors. `fetch` loads one vector.
template <class Dot, Along kAlong, class Fetch>
EHAT_INLINE void read_square(Vec (&square)[kLanes], Fetch fetch) {
  constexpr bool kPairs = Dot::kPerWord == 2;
  EHAT_UNROLL for (Index i = 0; i < kLanes; ++i) {
    if constexpr (kAlong == Along::depth) {
      square[i] = Dot::join(fetch(i, 0), kPairs ? fetch(i, kLanes) : Vec{});
    } else {
      square[i] =
          Dot::interleave(fetch(i * Dot::kPerWord, 0), kPairs ? fetch(2 * i + 1, 0) : Vec{});
    }
  }
}

template <DType kDType>
struct FetchInside {
  const char* corner;
  Index row_bytes;
  EHAT_INLINE Vec operator()(Index row, Index col) const {
    return load(corner + row * row_bytes + col * size_of(kDType), kDType, kLanes);
  }
};

struct FetchAtEdge {
  Matrix rest;
  __attribute__((noinline)) Vec operator()(Index row, Index col) const {
    return row < rest.rows && col < rest.cols ? load(rest, row, col) : Vec{};
  }
};

template <class Dot, Along kSource, Along kTarget, class Address>
void pack_squares(const Matrix source, Address address, Index target_step) {
  constexpr bool kDepthwise = kSource == Along::depth;
  constexpr Index kHeight = kLanes * (kDepthwise ? 1 : Dot::kPerWord);
  constexpr Index kWidth = kLanes * (kDepthwise ? Dot::kPerWord : 1);
  const Index row_bytes = source.row_stride * size_of(source.dtype);
  for (Index row = 0; row < source.rows; row += kHeight) {
    for (Index col = 0; col < source.cols; col += kWidth) {
      const Matrix rest = source.block(row, col, source.rows - row, source.cols - col);
      Vec square[kLanes];
      // These rows are cut too short for the processor to find the next ones by itself.
      if (!kDepthwise && rest.rows > kHeight) {
        EHAT_UNROLL for (Index i = kHeight; i < 2 * kHeight; ++i)
            __builtin_prefetch(rest.data + i * row_bytes, 0, 2);
      }
      if (rest.rows < kHeight || rest.cols < kWidth || rest.col_stride != 1) {
        read_square<Dot, kSource>(square, FetchAtEdge{rest});
      } else if (rest.dtype == DType::f32) {
        read_square<Dot, kSource>(square, FetchInside<DType::f32>{rest.data, row_bytes});
      } else if (rest.dtype == DType::bf16) {
        read_square<Dot, kSource>(square, FetchInside<DType::bf16>{rest.data, row_bytes});
      } else {
        read_square<Dot, kSource>(square, FetchInside<DType::f16>{rest.data, row_bytes});
      }
      if constexpr (kSource != kTarget) transpose(square);
      float* target = address(kDepthwise ? row : col, (kDepthwise ? col : row) / Dot::kPerWord);
      EHAT_UNROLL for (Index i = 0; i < kLanes; ++i) store(target + i * target_step, square[i]);
    }
  }
}

// Packs an operand [line][depth] of any dtype and strides into words, padded with zeros to whole
// squares. A square starts at address(line, word), and its vectors lie target_step apart.
template <class Dot, Along kTarget, class Address>
void pack(const Matrix& operand, Address address, Index target_step) {
  if (operand.col_stride != 1 && operand.row_stride == 1) {
    pack_squares<Dot, Along::lines, kTarget>(operand.transposed(), address, target_step);
  } else {
    pack_squares<Dot, Along::depth, kTarget>(operand, address, target_step);
  }
}

}  // namespace
}  // namespace ehat
