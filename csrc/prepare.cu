// Before a large sweep: the features' moments, the plan, and the points packed into whole tiles if the path has any.
#include "clumps.cuh"
#include "header.cuh"
#include "schedule.cuh"

namespace mmd {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;

// Moments are taken about the first row with weight, so that an offset costs no digits and equal rows give exactly 0.
// All threads of the block call it.
MMD_DEVICE Row anchor_row(const Job& job) {
  __shared__ int first;
  if (is_live(job, {0, 0})) return {0, 0};
  int count = job.task.size[0] + job.task.size[1], row = threadIdx.x;
  if (threadIdx.x == 0) first = count - 1;
  __syncthreads();
  while (row < count && !is_live(job, pooled_row(job, row))) row += kThreads;
  atomicMin(&first, row);
  __syncthreads();
  return pooled_row(job, first);
}

// A block sums z - anchor and its square for 32 features, over one chunk of the rows. Blocks past those sketch rows.
template <class Input>
__global__ void __launch_bounds__(kThreads) sum_moments(MMD_JOB) {
  __shared__ double parts[2][kWarps][kMomentFeatures];
  int chunks = job.layout.moment_chunks, chunk = blockIdx.x % chunks, d = job.task.features;
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, c = blockIdx.x / chunks * kMomentFeatures + lane;
  Row first = anchor_row(job);
  if (int past = int(blockIdx.x) - chunks * ceil_div(d, kMomentFeatures); past >= 0) {
    return sketch_row(job, past * kWarps + warp, features_of<Input>(job, first));
  }
  double sum = 0, squares = 0;
  if (c < d) {
    double anchor = is_radial(job) ? widen(features_of<Input>(job, first)[c]) : 0;
#pragma unroll 4
    for (int i = chunk * kWarps + warp; i < job.task.size[0] + job.task.size[1]; i += chunks * kWarps) {
      Row row = pooled_row(job, i);
      double offset = widen(features_of<Input>(job, row)[c]) - anchor;
      if (is_live(job, row)) sum += offset, squares += offset * offset;
    }
  }
  parts[0][warp][lane] = sum, parts[1][warp][lane] = squares;
  __syncthreads();
  if (warp >= 2 || c >= d) return;
  double total = 0;
  for (int k = 0; k < kWarps; ++k) total += parts[warp][k][lane];
  scratch<double>(job, job.layout.moments)[(int64_t(chunk) * 2 + warp) * d + c] = total;
}

// One block finds the centre and the mean of D, which is twice the sum of the variances, and makes the plan.
template <class Input>
__global__ void __launch_bounds__(kThreads) plan_problem(MMD_JOB) {
  using T = Compute<Input>;
  const Input* anchor = features_of<Input>(job, anchor_row(job));
  const double* moments = scratch<double>(job, job.layout.moments);
  Census census = take_census<T>(job);
  double live = census.live[0] + census.live[1], scatter = 0;
  for (int64_t c = threadIdx.x, d = job.task.features; c < d; c += kThreads) {
    double sum = 0, squares = 0;
#pragma unroll 8
    for (int chunk = 0; chunk < job.layout.moment_chunks; ++chunk) {
      sum += moments[chunk * 2 * d + c], squares += moments[(chunk * 2 + 1) * d + c];
    }
    scratch<T>(job, job.layout.centre)[c] = is_radial(job) ? T(widen(anchor[c]) + sum / live) : 0;
    scatter += is_radial(job) ? squares - sum * (sum / live) : squares;
  }
  double spread = 2 * block_sum(scatter) / fmax(live - 1, 1.0);
  Plan<T>& plan = *scratch<Plan<T>>(job, job.layout.plan);
  if (threadIdx.x == 0) make_plan(job, spread, census.total, plan);
  if constexpr (sizeof(T) == 4) {
    Header& header = *scratch<Header>(job, 0);
    if (threadIdx.x == 0 && job.layout.operand_width) make_header(job, plan, census, header);
    if (job.layout.sketches) {
      __syncthreads();
      if (is_clumped(job, clump_share(header) * spread) && threadIdx.x == 0) header.trusts_products = false;
    }
  }
  if (threadIdx.x != 0) return;
  int* counters = scratch<int>(job, job.layout.counters);
  counters[kBlocksDone] = counters[kRepairedBlocks] = 0;
  if (job.task.kind == Kind::kSweep && !swept_rows(job)) store_loss<T>(job, 0);  // an empty share launches no `finish`
}

// One warp rounds a centred row to one or two float16 terms, and finds its norm and its closeness limit.
// `features` is null for a row that only fills its tile.
template <class Input>
MMD_DEVICE void pack_operands(const Job& job, const Input* features, float weight, int64_t slot) {
  const Layout& layout = job.layout;
  const Header& header = *scratch<Header>(job, 0);
  const float* centre = scratch<float>(job, layout.centre);
  __half* high = scratch<__half>(job, layout.high) + slot * layout.operand_width;
  __half* low = scratch<__half>(job, layout.low) + slot * layout.operand_width;
  float unit = scratch<Plan<float>>(job, layout.plan)->unit, stretch = header.stretch;
  double norm = 0;
  for (int c = threadIdx.x % 32; c < layout.operand_width; c += 32) {
    float value = features && c < job.task.features ? (widen(features[c]) - centre[c]) * unit * stretch : 0;
    value = fmaxf(-0x1p15f, fminf(value, 0x1p15f));  // only a row of weight 0 can be out of range
    high[c] = __float2half(value);
    float rounded = __half2float(high[c]);
    if (layout.split) {
      low[c] = __float2half(value - rounded);
      rounded += __half2float(low[c]);
    }
    norm += double(rounded) * rounded;
  }
  norm = warp_sum(norm);
  if (threadIdx.x % 32 != 0) return;

  bool in_range = norm < 0x1p30, matters = features && (weight != 0 || job.task.row_sums);
  double base = exponent_base(job.profile);
  norm *= header.product_factor / -2.0;
  double limit = in_range && header.trusts_products ? closeness_limit(job, header, norm / base) * base : INFINITY;
  scratch<float>(job, layout.norms)[slot] = matters ? norm : 2 * norm + header.spread * base;  // padding stays far
  scratch<float>(job, layout.limits)[slot] = matters ? limit : -INFINITY;
  scratch<float>(job, layout.boosted)[slot] = weight * kBoost;
  if (is_radial(job)) return;
  scratch<float>(job, layout.norms)[slot] = header.half_constant;
  scratch<float>(job, layout.limits)[slot] = -INFINITY;
}

// A warp copies one row, times the plan's unit. The wide path adds to its results, so they are cleared here.
template <class Input>
__global__ void __launch_bounds__(kThreads) pack(MMD_JOB) {
  using T = Compute<Input>;
  const Layout& layout = job.layout;
  int lane = threadIdx.x % 32, slot = blockIdx.x * kWarps + threadIdx.x / 32, side = slot >= layout.tiles[0] * kTile;
  Row row{side, slot - side * layout.tiles[0] * kTile};
  const Input* features = row.index < job.task.size[side] ? features_of<Input>(job, row) : nullptr;
  T weight = features ? row_weight<T>(job, side, row.index) : 0, unit = scratch<Plan<T>>(job, layout.plan)->unit;
  T* point = packed_point<T>(job, side, row.index);
  for (int c = lane; c < layout.width; c += 32) point[c] = features && c < job.task.features ? widen(features[c]) * unit : 0;
  if (lane == 0) *packed_weight<T>(job, side, row.index) = weight;
  if constexpr (sizeof(T) == 4) {
    if (layout.operand_width) pack_operands(job, features, weight, slot);
  }
  if (job.task.path != Path::kWide || row.index >= layout.swept_tiles[side] * kTile) return;
  if (lane < 2) span_sums(job, 0, side, row.index)[lane] = 0;
  for (int c = lane; job.task.gradient[side] && c < layout.width; c += 32) span_pulls<T>(job, 0, side, row.index)[c] = 0;
}

}  // namespace

void launch_prepare(const Job& job) {
  const Layout& layout = job.layout;
  with_input_type(job, [&](auto input) {
    using Input = decltype(input);
    int64_t blocks = int64_t(layout.moment_chunks) * ceil_div(job.task.features, kMomentFeatures);
    launch(sum_moments<Input>, blocks + (layout.sketches ? kSketches / kWarps : 0), kThreads, job);
    launch(plan_problem<Input>, 1, kThreads, job);
    launch(pack<Input>, (layout.tiles[0] + layout.tiles[1]) * (kTile / kWarps), kThreads, job);
  });
}

}  // namespace mmd
