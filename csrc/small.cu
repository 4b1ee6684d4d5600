// Small problems in two launches: all distances, then everything else. Threads run across the features.
#include "radial.cuh"
#include "samples.cuh"

namespace mmd {
namespace {

constexpr int kPairs = kSmallTile * kSmallTile, kFeatureLanes = 64, kDistanceThreads = 256;
constexpr int kResultThreads = 32 * kSmallGroup;

template <class Input>
MMD_DEVICE double distance_in_double(const Job& job, int i, int j, int first, int step) {
  const Input *a = features_of<Input>(job, pooled_row(job, i)), *b = features_of<Input>(job, pooled_row(job, j));
  double sum = 0;
#pragma unroll 1
  for (int c = first; c < job.task.features; c += step) {
    double difference = double(widen(a[c])) - double(widen(b[c]));
    sum += difference * difference;
  }
  return sum;
}

// A block makes D for 8 x 8 pairs of the upper triangle, and its sum over the pairs that count in the bandwidth.
template <class Input>
__global__ void __launch_bounds__(kDistanceThreads) small_distances(MMD_JOB) {
  using T = Compute<Input>;
  __shared__ T parts[kPairs][kFeatureLanes + 4];
  int count = job.task.size[0] + job.task.size[1], tiles = ceil_div(count, kSmallTile);
  int first_row = blockIdx.x / tiles * kSmallTile, first_column = blockIdx.x % tiles * kSmallTile;
  double* tile_sum = scratch<double>(job, job.layout.tile_sums) + blockIdx.x;
  if (blockIdx.x == 0 && threadIdx.x == 0) scratch<int>(job, job.layout.counters)[kBlocksDone] = 0;
  if (first_column < first_row) {
    if (threadIdx.x == 0) *tile_sum = 0;
    return;
  }

  int lane = threadIdx.x % kFeatureLanes, quarter = threadIdx.x / kFeatureLanes;
  int down = quarter / 2 * 4, across = quarter % 2 * 4;
  const Input *rows[4], *columns[4];
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    rows[k] = features_of<Input>(job, pooled_row(job, min(first_row + down + k, count - 1)));
    columns[k] = features_of<Input>(job, pooled_row(job, min(first_column + across + k, count - 1)));
  }
  T sums[4][4] = {};
#pragma unroll 4
  for (int c = lane; c < job.task.features; c += kFeatureLanes) {
    T a[4], b[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) a[k] = widen(rows[k][c]), b[k] = widen(columns[k][c]);
#pragma unroll
    for (int k = 0; k < 16; ++k) {
      T difference = a[k / 4] - b[k % 4];
      sums[k / 4][k % 4] += difference * difference;
    }
  }
#pragma unroll
  for (int k = 0; k < 16; ++k) parts[(down + k / 4) * kSmallTile + across + k % 4][lane] = sums[k / 4][k % 4];
  __syncthreads();

  // Four threads add up each pair.
  int pair = threadIdx.x / 4, i = first_row + pair / kSmallTile, j = first_column + pair % kSmallTile;
  T sum = 0;
#pragma unroll
  for (int k = 0; k < kFeatureLanes; k += 4) sum += parts[pair][k + threadIdx.x % 4];
  double part = sum, whole = warp_sum<4>(part);
  bool inside = i < count && j < count;
  if (sizeof(T) == 4 && inside && i != j && !(whole > 1e-28 && whole < 1e37)) {  // float may have run out of range
    part = distance_in_double<Input>(job, i, j, threadIdx.x % 4, 4);
  }
  whole = warp_sum<4>(part);
  double* distances = scratch<double>(job, job.layout.distances);
  if (inside && threadIdx.x % 4 == 0) distances[i * count + j] = distances[j * count + i] = whole;
  bool counts = inside && is_live(job, pooled_row(job, i)) && is_live(job, pooled_row(job, j));
  double total = block_sum(counts ? part : 0.0);
  if (threadIdx.x == 0) *tile_sum = first_row == first_column ? total : 2 * total;
}

// A block takes 4 rows and 128 features. First a warp for each row makes its falls, then a thread for each feature
// makes its pulls. The blocks of the first features also give the loss, or the matrix.
template <class Input>
__global__ void __launch_bounds__(kResultThreads) small_results(MMD_JOB) {
  using T = Compute<Input>;
  __shared__ Plan<T> plan;
  __shared__ __align__(16) T falls[kSmallRows][kSmallGroup];
  const Task& task = job.task;
  int count = task.size[0] + task.size[1], tiles = ceil_div(count, kSmallTile), groups = ceil_div(count, kSmallGroup);
  int group = blockIdx.x % groups, chunk = blockIdx.x / groups;

  double all_pairs = 0;
  for (int k = threadIdx.x; k < tiles * tiles; k += kResultThreads) all_pairs += scratch<double>(job, job.layout.tile_sums)[k];
  all_pairs = block_sum(all_pairs);
  Census census = take_census<T>(job);
  double live = census.live[0] + census.live[1];
  if (threadIdx.x == 0) make_plan(job, all_pairs / fmax(live * (live - 1), 1.0), census.total, plan);
  __syncthreads();

  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, i = group * kSmallGroup + warp;
  Row row = pooled_row(job, i);
  bool is_swept = row.index < task.rows[row.side];
  double loss = 0;
  for (int other = 0; other < 2; ++other) {
    double sum = 0;
    for (int column = lane; column < task.size[other]; column += 32) {
      int j = other * task.size[0] + column;
      falls[j][warp] = 0;
      if (!is_swept || !task.visits[row.side][other]) continue;
      T distance[1] = {T(scratch<double>(job, job.layout.distances)[i * count + j] * plan.unit * plan.unit)};
      T value[1], fall[1];
      evaluate(job.profile, plan, distance, value, fall);
      if (task.kind == Kind::kMatrix) matrix_entry<T>(job, row.index, column) = T(value[0] * plan.height);
      if (task.kind == Kind::kMatrix || i == j) continue;
      T weight = task.kind == Kind::kSweep ? row_weight<T>(job, other, column) : pair_cotangent<T>(job, row.side, row.index, column);
      sum += double(weight) * value[0];
      falls[j][warp] = weight * fall[0];
    }
    sum = warp_sum(sum);
    if (task.kind == Kind::kSweep && is_swept && chunk == 0 && lane == 0) {
      loss += settle_row(job, plan, row.side, row.index, other, sum);
    }
  }
  __syncthreads();

  int c = chunk * kResultThreads + threadIdx.x;
  bool wanted[kSmallGroup], any_wanted = false;
#pragma unroll
  for (int r = 0; r < kSmallGroup; ++r) {
    row = pooled_row(job, group * kSmallGroup + r);
    any_wanted |= wanted[r] = task.gradient[row.side] && row.index < task.rows[row.side];
  }
  if (any_wanted && c < task.features) {
    T own[kSmallGroup], pulls[2][kSmallGroup] = {};
#pragma unroll
    for (int r = 0; r < kSmallGroup; ++r) {
      own[r] = widen(features_of<Input>(job, pooled_row(job, min(group * kSmallGroup + r, count - 1)))[c]);
    }
#pragma unroll
    for (int other = 0; other < 2; ++other) {
      const Input* feature = features_of<Input>(job, {other, 0}) + c;
#pragma unroll 8
      for (int column = 0; column < task.size[other]; ++column) {
        T position = widen(feature[int64_t(column) * task.features]);
#pragma unroll
        for (int r = 0; r < kSmallGroup; ++r) pulls[other][r] += falls[other * task.size[0] + column][r] * (position - own[r]);
      }
    }
#pragma unroll
    for (int r = 0; r < kSmallGroup; ++r) {
      if (!wanted[r]) continue;
      row = pooled_row(job, group * kSmallGroup + r);
      double pull = plan.coefficient[row.side] * pulls[0][r] + plan.coefficient[row.side + 1] * pulls[1][r];
      gradient_row<T>(job, row.side, row.index)[c] = T(pull * plan.unit * plan.gain * row_weight<T>(job, row.side, row.index));
    }
  }
  if (task.kind == Kind::kSweep && chunk == 0) add_to_loss<T>(job, loss, group, groups);
}

}  // namespace

void launch_small(const Job& job) {
  const Task& task = job.task;
  int count = task.size[0] + task.size[1], tiles = ceil_div(count, kSmallTile);
  int chunks = task.gradient[0] || task.gradient[1] ? ceil_div(task.features, kResultThreads) : 1;
  with_input_type(job, [&](auto input) {
    launch(small_distances<decltype(input)>, tiles * tiles, kDistanceThreads, job);
    launch(small_results<decltype(input)>, int64_t(ceil_div(count, kSmallGroup)) * chunks, kResultThreads, job);
  });
}

}  // namespace mmd
