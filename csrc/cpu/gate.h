// A gated FFN's product. Backward computes it again, so that only its two factors are kept.
#pragma once

#include "activation.h"
#include "storage.h"

namespace ehat {
namespace {

void gate_rows(const Gate p, Index first, Index last) {
  for (Index row = first; row < last; ++row) {
    for (Index col = 0; col < p.gate.cols; col += kLanes) {
      const Vec before = load(p.gate, row, col), up = load(p.up, row, col);
      const Activated opened = activate(before, p.activation);
      store(p.product, row, col, opened.value * up);
      if (!p.grad) continue;
      const Vec grad = load(p.grad, row, col);
      store(p.gate_grad, row, col, grad * up * opened.slope);
      store(p.up_grad, row, col, grad * opened.value);
    }
  }
}

void gate(const Gate& p, int threads) {
  for_row_runs(p.gate, threads, [&](Index first, Index last) { gate_rows(p, first, last); });
}

}  // namespace
}  // namespace ehat
