#pragma once

#include "storage.h"

namespace ehat {
namespace {

void embedding_forward(const std::vector<Index>& ids, const Matrix& table, const Matrix& out,
                       int threads) {
  const bool is_copy = table.dtype == out.dtype && table.col_stride == 1 && out.cols > 0;
  for_row_runs(out, threads, [&](Index first, Index last) {
    for (Index row = first; row < last; ++row) {
      if (is_copy) {
        std::memcpy(out.at(row, 0), table.at(ids[row], 0), out.cols * size_of(out.dtype));
        continue;
      }
      for (Index col = 0; col < out.cols; col += kLanes)
        store(out, row, col, load(table, ids[row], col));
    }
  });
}

// One long memset is faster than one for each row.
void zero_rows(const Matrix& m) {
  const Index together = m.row_stride == m.cols ? m.rows : 1;
  for (Index row = 0; row < m.rows && m.cols > 0; row += together)
    std::memset(m.at(row, 0), 0, together * m.cols * size_of(m.dtype));
}

// Writes every row of table_grad once. Repeats of an id are summed in fp32, in their batch order.
void embedding_backward(const std::vector<Index>& ids, const Matrix& grad, const Matrix& table_grad,
                        Index padding_id, int threads) {
  std::vector<std::pair<Index, Index>> uses;  // (id, row of grad)
  for (Index row = 0; row < grad.rows; ++row) {
    if (ids[row] != padding_id) uses.emplace_back(ids[row], row);
  }
  prefer_huge_pages(table_grad);
  std::sort(uses.begin(), uses.end());
  const Index padded = round_up(table_grad.cols, kLanes);
  for_row_runs(table_grad, threads, [&](Index first, Index last) {
    float* const sum = scratch(padded);
    auto use = std::lower_bound(uses.begin(), uses.end(), std::pair<Index, Index>(first, 0));
    for (Index id = first; id < last; ++id) {
      const Index next = use == uses.end() ? last : std::min(use->first, last);
      zero_rows(table_grad.block(id, 0, next - id, table_grad.cols));
      if ((id = next) == last) break;
      std::fill_n(sum, padded, 0.f);
      for (; use != uses.end() && use->first == id; ++use) add_row(grad, use->second, sum);
      store_row(table_grad, id, sum);
    }
  });
}

}  // namespace
}  // namespace ehat
