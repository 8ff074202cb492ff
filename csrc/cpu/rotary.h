// Rotary positions. Their gradient is the same turn, backwards.
#pragma once

#include "storage.h"

namespace ehat {
namespace {

void turn_rows(const Rotary p, Index first, Index last) {
  const Index half = p.cos_sin.cols / 2, padded = round_up(half, kLanes), rows = p.x.rows;
  float *const cosines = scratch(2 * padded), *const sines = cosines + padded;
  for (Index row = first; row < last; ++row) {
    load_row(p.cos_sin.block(0, 0, rows, half), row, cosines);
    load_row(p.cos_sin.block(0, half, rows, half), row, sines, p.backwards ? -1 : 1);
    for (Index head = 0; head < p.x.cols; head += 2 * half) {
      const auto part = [&](const Matrix& m, Index start) { return m.block(0, start, rows, half); };
      for (Index col = 0; col < half; col += kLanes) {
        const Vec a = load(part(p.x, head), row, col), b = load(part(p.x, head + half), row, col);
        const Vec cosine = load(cosines + col), sine = load(sines + col);
        store(part(p.out, head), row, col, a * cosine - b * sine);
        store(part(p.out, head + half), row, col, b * cosine + a * sine);
      }
    }
  }
}

void rotary(const Rotary& p, int threads) {
  for_row_runs(p.x, threads, [&](Index first, Index last) { turn_rows(p, first, last); });
}

}  // namespace
}  // namespace ehat
