// The linear estimator: rows i of x and of y against the rows i + 1 and i - 1 of both, by exact differences.
#include "radial.cuh"
#include "samples.cuh"

namespace mmd {
namespace {

constexpr int kLanes = 8, kThreads = kLanes * kLinearRows;
constexpr int kPairs = 8;            // pair k is the own row of side k / 4 with neighbour k % 4, which is of side k % 2
constexpr int kChunk = 32 * kLanes;  // features in one sum of the compute type

MMD_DEVICE int sign_of(int pair) { return pair / 4 == pair % 2 ? 1 : -1; }

// Eight lanes share the features of one index i. The pairs with i + 1 count in the loss, and all in the gradient.
template <class Input>
__global__ void __launch_bounds__(kThreads) linear(MMD_JOB) {
  using T = Compute<Input>;
  const Plan<T>& plan = *scratch<Plan<T>>(job, job.layout.plan);
  int n = job.task.size[0], d = job.task.features, lane = threadIdx.x % kLanes;
  int index = blockIdx.x * kLinearRows + threadIdx.x / kLanes, row = min(index, n - 1);
  const Input *own[2], *neighbours[4];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    own[side] = features_of<Input>(job, {side, row});
    neighbours[side] = features_of<Input>(job, {side, row + 1 < n ? row + 1 : 0});
    neighbours[2 + side] = features_of<Input>(job, {side, row ? row - 1 : n - 1});
  }
  T unit = T(plan.unit);
  auto difference = [&](int pair, int c) { return (widen(neighbours[pair % 4][c]) - widen(own[pair / 4][c])) * unit; };

  double totals[kPairs] = {};
  for (int chunk = 0; chunk < d; chunk += kChunk) {
    T sums[kPairs] = {};
#pragma unroll 4
    for (int c = chunk + lane; c < min(d, chunk + kChunk); c += kLanes) {
#pragma unroll
      for (int k = 0; k < kPairs; ++k) sums[k] += difference(k, c) * difference(k, c);
    }
#pragma unroll
    for (int k = 0; k < kPairs; ++k) totals[k] += sums[k];
  }
  T distances[kPairs], values[kPairs], falls[kPairs];
#pragma unroll
  for (int k = 0; k < kPairs; ++k) distances[k] = T(warp_sum<kLanes>(totals[k]));
  evaluate(job.profile, plan, distances, values, falls);

  T gain = T(plan.gain / (2.0 * n));
  bool with_gradient = index < n && (job.task.gradient[0] || job.task.gradient[1]);
#pragma unroll 2
  for (int c = lane; with_gradient && c < d; c += kLanes) {
    T pulls[2] = {};
#pragma unroll
    for (int k = 0; k < kPairs; ++k) pulls[k / 4] += sign_of(k) * falls[k] * difference(k, c);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (job.task.gradient[side]) gradient_row<T>(job, side, row)[c] = pulls[side] * gain;
    }
  }
  double loss = (double(values[0]) - values[1]) + (double(values[5]) - values[4]);
  add_to_loss<T>(job, index < n && lane == 0 ? loss * plan.height / n : 0, blockIdx.x, ceil_div(n, kLinearRows));
}

}  // namespace

void launch_linear(const Job& job) {
  with_input_type(job, [&](auto input) {
    launch(linear<decltype(input)>, ceil_div(job.task.size[0], kLinearRows), kThreads, job);
  });
}

}  // namespace mmd
