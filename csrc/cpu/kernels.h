// Compiles every kernel for one instruction set. The including file defines EHAT_LANES (floats per
// vector), EHAT_TABLE (the table to define), and optionally EHAT_TARGET and EHAT_BF16_DOT.
//
// The target is a pragma, not a compiler flag, and starts after the library headers. Otherwise the
// linker could give every caller the AVX-512 copy of some inline library function.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "api.h"
#include "runtime.h"

#define EHAT_STRINGIFY(...) #__VA_ARGS__
#define EHAT_PRAGMA(...) _Pragma(EHAT_STRINGIFY(__VA_ARGS__))

#if defined(EHAT_TARGET) && defined(__clang__)
EHAT_PRAGMA(clang attribute push(__attribute__((target(EHAT_TARGET))), apply_to = function))
#elif defined(EHAT_TARGET)
EHAT_PRAGMA(GCC target(EHAT_TARGET))
#endif

#include "adamw.h"
#include "add.h"
#include "attention.h"
#include "attention_backward.h"
#include "cross_entropy.h"
#include "divergence.h"
#include "dropout.h"
#include "embedding.h"
#include "gate.h"
#include "layer_norm.h"
#include "matmul.h"
#include "peak.h"
#include "rotary.h"

#if defined(EHAT_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

namespace ehat {
const Kernels EHAT_TABLE = {matmul,
                            attention_forward,
                            attention_backward,
                            layer_norm_forward,
                            layer_norm_backward,
                            embedding_forward,
                            embedding_backward,
                            dropout,
                            cross_entropy,
                            divergence,
                            rotary,
                            gate,
                            add,
                            adamw,
                            peak_flops};
}
