// Whether a sample is a few tight clumps, judged from sketches of some of its rows.
//
// Products rely on the rows' rounding errors to average out. In a clump they do not, since its rows round alike.
#pragma once
#include "samples.cuh"

namespace mmd {

constexpr int kPairs = kSketches * (kSketches - 1) / 2;
// One product fails on dozens of clumps. Three fail only on a handful, which must be much tighter.
constexpr int kClumpedPairs = 4, kSplitClumpedPairs = kPairs / 8;
constexpr double kSplitTightness = 64;
constexpr double kGoldenFraction = 0.6180339887498949;

// A pseudo-random number of mean 0 and variance 1.
MMD_DEVICE float sketch_factor(unsigned feature) {
  unsigned bits = (feature + 1) * 0x9e3779b9u;
  bits = (bits ^ bits >> 15) * 0x6a09e667u;
  return int(bits ^ bits >> 13) * (1.7320508f * 0x1p-31f);
}

// A warp projects one row to 32 numbers, whose distances are about those of the rows. Padding gives NaN, which is near nothing.
template <class Input>
MMD_DEVICE void sketch_row(const Job& job, int sketch, const Input* anchor) {
  double place = sketch * kGoldenFraction;  // spreads the rows evenly, and in step with no pattern
  Row row = pooled_row(job, (place - floor(place)) * (job.task.size[0] + job.task.size[1]));
  const Input* features = features_of<Input>(job, row);
  double sum = is_live(job, row) ? 0 : nan("");
#pragma unroll 8
  for (int c = threadIdx.x % 32; c < job.task.features; c += 32) sum += (double(widen(features[c])) - widen(anchor[c])) * sketch_factor(c);
  scratch<double>(job, job.layout.sketches)[sketch * 32 + threadIdx.x % 32] = sum;
}

// Whether too many pairs of sketches have a squared distance below `near`. All threads of the block call it.
MMD_DEVICE bool is_clumped(const Job& job, double near) {
  __shared__ float sketches[32][kSketches + 1];
  double unit = rsqrt(job.layout.split ? near / kSplitTightness : near), pairs = 0;
  for (int k = threadIdx.x; k < 32 * kSketches; k += blockDim.x) {
    sketches[k % 32][k / 32] = scratch<double>(job, job.layout.sketches)[k] * unit;
  }
  __syncthreads();
  for (int k = threadIdx.x; k < kSketches * kSketches / 2; k += blockDim.x) {
    int own = k % kSketches, other = (own + 1 + k / kSketches) % kSketches;
    float distance = 0;
#pragma unroll
    for (int c = 0; c < 32; ++c) distance += (sketches[c][own] - sketches[c][other]) * (sketches[c][own] - sketches[c][other]);
    pairs += distance < 1 && k < kPairs;  // the last step round the circle meets each pair twice
  }
  return block_sum(pairs) >= (job.layout.split ? kSplitClumpedPairs : kClumpedPairs);
}

}  // namespace mmd
