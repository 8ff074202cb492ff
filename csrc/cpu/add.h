// A plan's residual connection, which rounds as torch's sum does.
#pragma once

#include "storage.h"

namespace ehat {
namespace {

void add_rows(const Matrix a, const Matrix b, const Matrix out, Index first, Index last) {
  for (Index row = first; row < last; ++row) {
    for (Index col = 0; col < out.cols; col += kLanes)
      store(out, row, col, load(a, row, col) + load(b, row, col));
  }
}

void add(const Matrix& a, const Matrix& b, const Matrix& out, int threads) {
  for_row_runs(out, threads, [&](Index first, Index last) { add_rows(a, b, out, first, last); });
}

}  // namespace
}  // namespace ehat
