// Attention for one decoding step: a single query per sequence, over a cache of keys and values.
//
// A block owns one head of one sequence. Its groups of 16 lanes take turns at the keys, each with
// an online softmax of its own, and are merged at the end.
#pragma once

#include <cfloat>

#include "common.cuh"

namespace ehat {

constexpr int kGroupLanes = 16, kGroups = 16;

// [batch][length][channels], with adjacent channels.
struct Batch {
  const void* data;
  Index batch_stride, row_stride;
};

struct Decode {
  Batch q, k, v;
  Array out;                     // contiguous, at capacity
  float* stats;                  // [heads][2][batch]: the largest score and 1 / softmax sum
  const std::uint8_t* key_mask;  // [batch][key capacity], or null
  int batch;
  Size keys, heads, width, key_heads;  // adjacent query heads share a head of keys and values
  int reach_back;
  bool has_scale;
  float scale;
  const float* scale_at;  // overrides `scale`, unless null
};

template <class T>
__global__ void __launch_bounds__(kGroups* kGroupLanes) decode_kernel(const Decode p) {
  // A head wider than kChunk takes several passes over the keys.
  constexpr int kRun = 4, kRuns = 4, kStep = kGroupLanes * kRun, kChunk = kRuns * kStep;
  __shared__ float partial[kGroups][kChunk], maxima[kGroups], sums[kGroups];

  const int head = blockIdx.x % p.heads.capacity, sequence = blockIdx.x / p.heads.capacity;
  const int heads = p.heads.get(), keys = p.keys.get();
  if (head >= heads) return;
  const int size = p.width.get() / heads;
  const int thread = threadIdx.x, group = thread / kGroupLanes, lane = thread % kGroupLanes;
  const int key_heads = p.key_heads.get();
  const int key_head = head * key_heads / heads;
  const auto row = [&](const Batch& batch, int number, int head_number) {
    return static_cast<const T*>(batch.data) + sequence * batch.batch_stride +
           number * batch.row_stride + head_number * size;
  };
  const float given_scale = p.scale_at != nullptr ? *p.scale_at : p.scale;
  const float scale = p.has_scale ? given_scale : 1.f / sqrtf(static_cast<float>(size));
  const int first_key = keys - 1 > p.reach_back ? keys - 1 - p.reach_back : 0;

  for (int chunk = 0; chunk < size; chunk += kChunk) {
    float maximum = -FLT_MAX, sum = 0, mixed[kRuns][kRun] = {};
    for (int turn = first_key; turn < keys; turn += kGroups) {
      // A masked key is never read, since a weight of zero would not cancel a NaN in it.
      const int key = turn + group;
      const bool real = key < keys && (p.key_mask == nullptr ||
                                       p.key_mask[Index{sequence} * p.keys.capacity + key]);
      float score = 0;
      for (int col = lane * kRun; real && col < size; col += kStep) {
        float q[kRun], k[kRun];
        load_run(row(p.q, 0, head) + col, size - col, q);
        load_run(row(p.k, key, key_head) + col, size - col, k);
#pragma unroll
        for (int i = 0; i < kRun; ++i) score += q[i] * k[i];
      }
      score = group_sum<kGroupLanes>(score) * scale;
      if (!real) continue;
      const float larger = fmaxf(maximum, score);
      const float shrink = expf(maximum - larger), weight = expf(score - larger);
      maximum = larger;
      sum = sum * shrink + weight;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int col = chunk + run * kStep + lane * kRun;
        float v[kRun];
        load_run(row(p.v, key, key_head) + col, size - col, v);
#pragma unroll
        for (int i = 0; i < kRun; ++i) mixed[run][i] = mixed[run][i] * shrink + weight * v[i];
      }
    }

    __syncthreads();
    if (lane == 0) maxima[group] = maximum, sums[group] = sum;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) partial[group][run * kStep + lane * kRun + i] = mixed[run][i];
    }
    __syncthreads();

    static_assert(kChunk == kGroups * kGroupLanes, "each thread merges one channel");
    float value = 0;
    sum = 0;
    for (int g = 0; g < kGroups; ++g) maximum = fmaxf(maximum, maxima[g]);
    for (int g = 0; g < kGroups; ++g) {
      const float shrink = expf(maxima[g] - maximum);
      sum += sums[g] * shrink;
      value += partial[g][thread] * shrink;
    }
    const float inverse = sum == 0 ? 0 : 1 / sum;
    const Index start = Index{sequence} * p.width.capacity + head * size + chunk;
    if (chunk + thread < size) p.out.store(start + thread, value * inverse);
    if (thread == 0) {
      p.stats[Index{2 * head} * p.batch + sequence] = maximum;
      p.stats[Index{2 * head + 1} * p.batch + sequence] = inverse;
    }
  }
}

inline void decode(const Decode& p, Target target) {
  with_type(p.out.dtype, [&](auto element) {
    void (*kernel)(Decode) = decode_kernel<decltype(element)>;
    launch(kernel, dim3(p.batch * p.heads.capacity), kGroups * kGroupLanes, p, target);
  });
}

}  // namespace ehat
