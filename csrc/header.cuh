// What the Triton kernels read at the start of a problem's scratch memory. triton_kernels/header.py is its twin.
//
// They take distances from |a|^2 + |b|^2 - 2ab, on centred points that are stretched to fill the range of float16.
// A row that has a pair too close for that marks its sum as NaN, and `tiled` then redoes it with exact differences.
#pragma once
#include "radial.cuh"
#include "samples.cuh"

namespace mmd {

constexpr float kBoost = 512;      // times the weights, so that small falls do not underflow in float16
constexpr double kLargestFall = 32;  // times kBoost, well within float16
// A pair is too close if D + slack < kClose * |a|^2. mmd_cuda/backends/blocked/cloud.py has the same rule.
constexpr double kClose = 1.0 / 16;
constexpr double kGaussianReach = 30;  // widths beyond which a Gaussian is too flat for the error of D to matter
constexpr double kBlur = 0x1p-15;      // times |a|^2: more than rounding can add to D
constexpr double kCuspGuard = 0x1p-12;  // of the spread or the narrowest width: a cusp is too steep for float16 within
constexpr double kClumpWidth = 1.0 / 1600;  // of D in a clump, over the spread, where that is the narrowest width
constexpr double kLightWeights = 0x1p-12;  // a lower mean weight makes products of two weights underflow
constexpr double kLargestGain = 4;  // of a coefficient over the biased one: more would magnify the underflow of light rows
constexpr double kLargestBase = 0x1p24;  // of a polynomial, whose degree is at most 4 here

struct Header {
  double coefficient[3];
  // Offsets, in units of kAlignment.
  int high, low, norms, limits, boosted, sums, pulls, workspace;
  int tiles[2], swept_tiles[2], visits[2][2], gradient[2];
  int width, operand_width, rounds, is_ladder;
  float product_factor;  // t = norm_i + norm_j + product_factor * ab
  float pull_factor;     // from boosted falls, boosted weights and stretched points to a pull
  float alpha, height;
  float ratio[kMaxTerms], amplitude[kMaxTerms], steepness[kMaxTerms];
  int size[2];

  // For `pack` alone. Distances here are over the widest width.
  double stretch, slack, spread;
  float half_constant;  // stands in for a polynomial's norms, so that t is its base
  bool trusts_products;
};
static_assert(sizeof(Header) <= kHeaderBytes);

// Bounds one term's fall where t is at least `nearest`.
MMD_DEVICE double largest_fall(const Profile& profile, double nearest) {
  if (profile.family == Family::kLaplace || profile.family == Family::kEnergy) return 0.5 * rsqrt(nearest);
  return profile.family == Family::kRationalQuadratic ? profile.parameter[0] : profile.family == Family::kMatern32 ? 1.5 : 1;
}

// One thread calls it.
MMD_DEVICE void make_header(const Job& job, Plan<float>& plan, const Census& census, Header& header) {
  const Layout& layout = job.layout;
  const Profile& profile = job.profile;
  header.high = layout.high / kAlignment, header.low = layout.low / kAlignment;
  header.norms = layout.norms / kAlignment, header.limits = layout.limits / kAlignment;
  header.boosted = layout.boosted / kAlignment, header.workspace = layout.workspace / kAlignment;
  header.sums = layout.sums / kAlignment, header.pulls = layout.pulls / kAlignment;
  header.width = layout.width, header.operand_width = layout.operand_width, header.rounds = layout.rounds;
  header.is_ladder = plan.is_ladder, header.alpha = profile.parameter[0], header.height = plan.height, header.trusts_products = true;
  for (int block = 0; block < 3; ++block) header.coefficient[block] = plan.coefficient[block];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    header.tiles[side] = layout.tiles[side], header.swept_tiles[side] = layout.swept_tiles[side];
    header.visits[side][0] = job.task.visits[side][0], header.visits[side][1] = job.task.visits[side][1];
    header.gradient[side] = job.task.gradient[side], header.size[side] = job.task.size[side];
    if (job.task.path == Path::kWide && census.size[side] < kLightWeights * census.live[side]) header.trusts_products = false;
    double gain = fabs(plan.coefficient[2 * side]) * census.size[side] * census.size[side];
    if (job.call.weights[side] && gain > kLargestGain) header.trusts_products = false;
  }

  // No row is farther from the centre than the root of all rows' squares.
  double spread = plan.spread > 0 && isfinite(plan.spread) ? plan.spread * plan.unit * plan.unit : 1;
  double squares = spread * fmax(census.live[0] + census.live[1], 1.0);
  double stretch = power_of_two_below<float>(0x1p14 * rsqrt(squares));
  double base_rate = plan.widest_rate * exponent_base(profile), steepest = 1, bound = 0;
  header.stretch = stretch, header.spread = spread * plan.widest_rate;
  header.product_factor = -2 * base_rate / (stretch * stretch);
  if (!is_radial(job)) {  // the base is scaled so that the boosted sums of its power stay within float32
    double gamma = profile.parameter[1] / (plan.unit * plan.unit), constant = profile.parameter[2];
    double scale = power_of_two_below<double>(kLargestBase / (gamma * squares + fabs(constant)));
    header.product_factor = scale * gamma / (stretch * stretch), header.half_constant = scale * constant / 2;
    plan.height = ldexp(plan.height, -ilogb(scale) * int(profile.parameter[0]));
  }
  for (int s = 0; s < profile.terms; ++s) steepest = fmax(steepest, plan.rate[s] / base_rate);
  double nearest = kCuspGuard * fmin(header.spread, 1 / steepest), at_origin = largest_fall(profile, 0);
  header.slack = isfinite(at_origin) ? 1 / (steepest * fmax(at_origin, 1.0)) : -nearest;
  for (int s = 0; s < profile.terms; ++s) {
    header.ratio[s] = plan.rate[s] / base_rate, header.amplitude[s] = plan.amplitude[s];
    bound += fabs(plan.steepness[s]) * largest_fall(profile, nearest * header.ratio[s]);
  }
  double fall_unit = plan.is_ladder || bound == 0 ? 1 : bound / kLargestFall;
  for (int s = 0; s < profile.terms; ++s) header.steepness[s] = plan.steepness[s] / fall_unit;
  header.pull_factor = fall_unit / (kBoost * kBoost * stretch);
}

// The share of the spread below which a pair counts towards a clump. At a cusp, such pairs are too close in any case.
MMD_DEVICE double clump_share(const Header& header) {
  return header.slack > 0 ? fmin(kClumpWidth * header.spread / header.slack, kClose / 2) : 0;
}

// The distance, over the widest width, below which products are not trusted for a row of this squared norm.
// A user can magnify any one entry of a matrix, so there no pair is excused because the kernel is flat.
MMD_DEVICE double closeness_limit(const Job& job, const Header& header, double norm) {
  double limit = kClose * norm - header.slack;
  if (job.task.kind != Kind::kSweep) return fmax(limit, kClose * norm);
  return job.profile.family == Family::kGaussian ? fmin(limit, kGaussianReach + kBlur * norm) : limit;
}

}  // namespace mmd
