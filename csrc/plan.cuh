// What follows from a problem's bandwidth, worked out on the device, and the last steps from sums to results.
//
// The kernels see points times `unit`, a power of two that brings the widest term's width near 1. A *fall* is minus
// the kernel's derivative in D over that width, and a row's *pull* is w_i sum_j c w_j fall_ij (z_j - z_i).
#pragma once
#include "device.cuh"

namespace mmd {

constexpr double kLog2e = 1.4426950408889634;

template <class T>
struct Plan {
  double unit;
  double widest_rate;  // one over the widest width, in the kernels' units
  double height;       // multiplies every result: NaN for an invalid problem
  double gain;         // from a pull to a gradient
  double at_zero;      // k(0)
  double spread;       // the mean of D
  Total total[2];
  double coefficient[3];
  bool is_ladder;
  // A term is amplitude * f(D * rate), and its fall is steepness * fall(D * rate). A Gaussian's rate is in base 2.
  T rate[kMaxTerms], amplitude[kMaxTerms], steepness[kMaxTerms];
};
static_assert(sizeof(Plan<double>) <= kPlanBytes);

MMD_DEVICE double exponent_base(const Profile& profile) { return profile.family == Family::kGaussian ? kLog2e : 1; }

// The largest power of two that is at most `value`, within the range of T.
template <class T>
MMD_DEVICE double power_of_two_below(double value) {
  int limit = sizeof(T) == 4 ? 120 : 1000;
  return ldexp(1.0, max(-limit, min(ilogb(value), limit)));
}

// One thread calls it. Its twin in PyTorch is `Cloud`.
template <class T>
MMD_DEVICE void make_plan(const Job& job, double spread, const Total (&total)[2], Plan<T>& plan) {
  const Profile& profile = job.profile;
  double bandwidth = job.call.bandwidth ? job.call.bandwidth[blockIdx.y] : job.call.fixed_bandwidth;
  if (bandwidth == 0) bandwidth = spread == 0 ? 1 : spread;
  bool valid = isfinite(spread) && isfinite(bandwidth) && bandwidth > 0;
  if (!valid) bandwidth = 1;

  double widest = 0;
  for (int s = 0; s < profile.terms; ++s) widest = fmax(widest, bandwidth * profile.scale[s] + profile.epsilon);
  double unit = power_of_two_below<T>(rsqrt(widest)), widest_rate = 1 / (widest * unit * unit);
  double height = !valid ? nan("") : profile.family == Family::kEnergy ? sqrt(bandwidth) : 1;
  double base = exponent_base(profile), at_zero = 0;
  for (int s = 0; s < profile.terms; ++s) {
    double ratio = widest / (bandwidth * profile.scale[s] + profile.epsilon), amplitude = profile.amplitude[s];
    if (job.call.mix) amplitude *= job.call.mix[int64_t(blockIdx.y) * profile.terms + s];
    plan.rate[s] = T(ratio * widest_rate * base);
    plan.amplitude[s] = T(profile.moment ? amplitude / base : amplitude);
    plan.steepness[s] = T(amplitude * ratio);
    at_zero += T(amplitude);
  }
  double rounding = sizeof(T) == 4 ? 0x1p-23 : 0x1p-52;
  plan.is_ladder = profile.is_ladder && !job.call.mix && profile.epsilon <= 4 * rounding * bandwidth * profile.scale[0];
  plan.at_zero = profile.moment || profile.family >= Family::kEnergy ? 0 : at_zero;
  plan.unit = unit, plan.widest_rate = widest_rate, plan.height = height, plan.spread = spread;
  plan.gain = 4 * height * widest_rate * unit;
  plan.total[0] = total[0], plan.total[1] = total[1];
  for (int block = 0; block < 3; ++block) {
    const double* normalisers = job.call.normalisers;
    plan.coefficient[block] = job.task.coefficient[block] * (normalisers ? normalisers[blockIdx.y * 3 + block] : 1);
  }
}

// Multiplies by a double at the cost of floats. A coefficient rounded to float would tip the balance of x against y.
template <class T>
struct Factor {
  T high, low;
  MMD_DEVICE explicit Factor(double value) : high(T(value)), low(T(value - T(value))) {}
  MMD_DEVICE T operator*(T value) const { return fma(value, high, value * low); }
};

// Takes a swept row's sum of w_j k over the other rows of side `other`: stores its row sum, returns its part of the loss.
template <class T>
MMD_DEVICE double settle_row(const Job& job, const Plan<T>& plan, int side, int row, int other, double sum) {
  const Task& task = job.task;
  double weight = row_weight<T>(job, side, row);
  sum -= plan.at_zero * plan.total[other].without(side == other ? weight : 0);
  if (!task.visits[side][other] || (plan.spread == 0 && weight != 0 && is_radial(job))) sum = 0;
  sum *= plan.height;
  int64_t slot = int64_t(blockIdx.y) * (task.rows[0] + task.rows[1]) + side * task.rows[0] + row;
  if (task.row_sums) job.call.row_sums[slot * 2 + other] = sum;
  return task.visits[side][other] * plan.coefficient[side + other] * weight * sum;
}

template <class T>
MMD_DEVICE T* gradient_row(const Job& job, int side, int row) {
  int x_rows = job.task.gradient[0] * job.task.rows[0], y_rows = job.task.gradient[1] * job.task.rows[1];
  int64_t slot = int64_t(blockIdx.y) * (x_rows + y_rows) + side * x_rows + row;
  return static_cast<T*>(job.call.gradient) + slot * job.task.features;
}

template <class T>
MMD_DEVICE void store_loss(const Job& job, double loss) {
  if (job.call.precise) {
    static_cast<double*>(job.call.loss)[blockIdx.y] = loss;
  } else {
    static_cast<T*>(job.call.loss)[blockIdx.y] = T(loss);
  }
}

// Each of `blocks` blocks gives its threads' parts. The last to arrive adds them up, in an order that is fixed.
template <class T>
MMD_DEVICE void add_to_loss(const Job& job, double part, int block, int blocks) {
  __shared__ bool is_last;
  double* losses = scratch<double>(job, job.layout.losses);
  part = block_sum(part);
  if (threadIdx.x == 0) {
    losses[block] = part;
    __threadfence();
    is_last = atomicAdd(scratch<int>(job, job.layout.counters) + kBlocksDone, 1) == blocks - 1;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;
  double loss = 0;
  for (int k = threadIdx.x; k < blocks; k += blockDim.x) loss += __ldcg(losses + k);
  loss = block_sum(loss);
  if (threadIdx.x == 0) store_loss<T>(job, loss);
}

}  // namespace mmd
