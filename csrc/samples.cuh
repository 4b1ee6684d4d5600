// Reading the caller's samples, in any of their dtypes, as one pooled sample.
#pragma once
#include <cuda_fp16.h>

#include "device.cuh"

namespace mmd {

struct Bfloat16 {
  uint16_t bits;
};

MMD_DEVICE float widen(float value) { return value; }
MMD_DEVICE double widen(double value) { return value; }
MMD_DEVICE float widen(__half value) { return __half2float(value); }
MMD_DEVICE float widen(Bfloat16 value) { return __uint_as_float(unsigned(value.bits) << 16); }

template <class Input>
using Compute = decltype(widen(Input()));

// Calls `action` with a value of the samples' element type.
template <class Action>
void with_input_type(const Job& job, Action action) {
  switch (job.task.dtype) {
    case Dtype::kFloat32: return action(float());
    case Dtype::kFloat64: return action(double());
    case Dtype::kFloat16: return action(__half());
    case Dtype::kBfloat16: return action(Bfloat16());
  }
}

struct Row {
  int side, index;
};

MMD_DEVICE Row pooled_row(const Job& job, int row) {
  int side = row >= job.task.size[0];
  return {side, row - side * job.task.size[0]};
}

template <class Input>
MMD_DEVICE const Input* features_of(const Job& job, Row row) {
  int64_t index = int64_t(blockIdx.y) * job.task.size[row.side] + row.index;
  return static_cast<const Input*>(job.call.samples[row.side]) + index * job.task.features;
}

// Whether a row counts in the bandwidth.
MMD_DEVICE bool is_live(const Job& job, Row row) { return row_weight<double>(job, row.side, row.index) != 0; }

struct Census {
  double live[2], size[2];  // of each side: its rows with weight, and the sum of |weight|
  Total total[2];
};

// All threads of the block call it.
template <class T>
MMD_DEVICE Census take_census(const Job& job) {
  Census census;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    census.live[side] = census.size[side] = job.task.size[side];
    census.total[side] = {census.size[side], 0};
    if (!job.call.weights[side]) continue;
    double live = 0, whole = 0, fraction = 0, size = 0;
    for (int row = threadIdx.x; row < job.task.size[side]; row += blockDim.x) {
      live += is_live(job, {side, row});
      double weight = row_weight<T>(job, side, row);
      whole += trunc(weight), fraction += weight - trunc(weight), size += fabs(weight);
    }
    census.live[side] = block_sum(live);
    census.total[side] = {block_sum(whole), block_sum(fraction)};
    census.size[side] = block_sum(size);
  }
  return census;
}

}  // namespace mmd
