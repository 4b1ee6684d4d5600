// The sweep and the pullback by exact differences, for any count of features. After the tensor cores it is the repair:
// a block returns at once unless one of its rows was marked.
#include "differences.cuh"
#include "radial.cuh"

namespace mmd {
namespace {

template <class T>
MMD_DEVICE bool needs_repair(const Job& job, const Plan<T>& plan, Strip strip, int height) {
  bool marked = false;
  if (int row = strip.first + threadIdx.x / 2, other = threadIdx.x % 2; row < strip.first + height) {
    marked = row < job.task.rows[strip.side] && !isfinite(span_sums(job, strip.part, strip.side, row)[other]);
  }
  marked = __syncthreads_or(marked) && isfinite(plan.height);  // no arithmetic mends an invalid input
  if (marked && threadIdx.x == 0) atomicAdd(scratch<int>(job, job.layout.counters) + kRepairedBlocks, 1);
  return marked;
}

// Adds `factor * sum_j pairs[i][j] (z_j - z_i)` to the rows' pulls. A thread takes one vector of each chunk of features.
template <class T>
MMD_DEVICE void add_pulls(DifferenceTile<T>& tile, const T* rows, const T* columns, int width, Factor<T> factor, T* pulls) {
  using Tile = DifferenceTile<T>;
  constexpr int kSize = Tile::kSize, kStep = Tile::kThreads / Tile::kVectors, kOwn = Tile::kRows / kStep;
  int vector = threadIdx.x % Tile::kVectors, first = threadIdx.x / Tile::kVectors;
  for (int chunk = 0; chunk < width; chunk += Tile::kFeatures) {
    __syncthreads();
    if (width > Tile::kFeatures) {  // else the only chunk is still there
      Tile::stage(rows, width, chunk, tile.rows);
      Tile::stage(columns, width, chunk, tile.columns);
      __syncthreads();
    }
    int feature = chunk + vector * kSize;
    if (feature >= width) continue;
    Vector<T> own[kOwn], sums[kOwn] = {};
#pragma unroll
    for (int r = 0; r < kOwn; ++r) own[r] = tile.rows[first + r * kStep][vector];
#pragma unroll 4
    for (int group = 0; group < Tile::kColumns / kSize; ++group) {
#pragma unroll
      for (int k = 0; k < kSize * kOwn; ++k) {
        int j = k / kOwn, r = k % kOwn;
        Vector<T> falls = tile.pairs[first + r * kStep][group], point = tile.columns[group * kSize + j][vector];
#pragma unroll
        for (int c = 0; c < kSize; ++c) sums[r].at[c] += falls.at[j] * (point.at[c] - own[r].at[c]);
      }
    }
#pragma unroll
    for (int r = 0; r < kOwn; ++r) {
      auto* target = reinterpret_cast<Vector<T>*>(pulls + int64_t(first + r * kStep) * width + feature);
      Vector<T> total = *target;
#pragma unroll
      for (int c = 0; c < kSize; ++c) total.at[c] += factor * sums[r].at[c];
      *target = total;
    }
  }
}

// A block sweeps one strip of rows over one span, 64 columns at a time.
template <class T>
__global__ void __launch_bounds__(DifferenceTile<T>::kThreads, 2) tiled(MMD_JOB) {
  using Tile = DifferenceTile<T>;
  __shared__ Tile tile;
  const Task& task = job.task;
  const Plan<T>& plan = *scratch<Plan<T>>(job, job.layout.plan);
  Strip strip = own_strip(job, Tile::kRows);
  auto [side, first, span] = strip;
  if (first >= task.rows[side] || (job.layout.operand_width && !needs_repair(job, plan, strip, Tile::kRows))) return;

  int width = job.layout.width;
  bool is_sweep = task.kind == Kind::kSweep, with_gradient = task.gradient[side];
  const T* rows = packed_point<T>(job, side, first);
  T* pulls = span_pulls<T>(job, span, side, first);
  double* sums = span_sums(job, span, side, first);
  for (int64_t k = threadIdx.x; with_gradient && k < int64_t(Tile::kRows) * width; k += Tile::kThreads) pulls[k] = 0;
  if (is_sweep && threadIdx.x < 2 * Tile::kRows) sums[threadIdx.x] = 0;

  for (Segments segment(job, side, span); segment.advance();) {
    int other = segment.side;
    T segment_sums[Tile::kOwnRows] = {};
    for (int start = segment.start; start < min(segment.stop, task.size[other]); start += Tile::kColumns) {
      const T* columns = packed_point<T>(job, other, start);
      T distances[Tile::kPairs], values[Tile::kPairs], falls[Tile::kPairs], step_sums[Tile::kOwnRows] = {};
      tile.distances(rows, columns, width, distances);
      evaluate(job.profile, plan, distances, values, falls);
#pragma unroll
      for (int k = 0; k < Tile::kPairs; ++k) {
        int row = first + Tile::row(k), column = start + Tile::column(k);
        T weight = other == side && row == column ? 0 : *packed_weight<T>(job, other, column);
        if (!is_sweep) weight = weight != 0 && row < task.size[side] ? pair_cotangent<T>(job, side, row, column) : 0;
        step_sums[k / Tile::kOwnColumns] += weight * values[k];
        tile.pair(Tile::row(k), Tile::column(k)) = weight * falls[k] * *packed_weight<T>(job, side, row);
      }
#pragma unroll
      for (int r = 0; r < Tile::kOwnRows; ++r) segment_sums[r] += step_sums[r];
      if (with_gradient) add_pulls(tile, rows, columns, width, Factor<T>(plan.coefficient[side + other]), pulls);
    }
#pragma unroll
    for (int r = 0; r < Tile::kOwnRows; ++r) {
      double sum = warp_sum<16>(double(segment_sums[r]));
      if (is_sweep && threadIdx.x % 16 == 0) sums[Tile::row(r * Tile::kOwnColumns) * 2 + other] += sum;
    }
  }
}

template <class T>
void launch_as(const Job& job) {
  using Tile = DifferenceTile<T>;
  launch(tiled<T>, int64_t(swept_rows(job) / Tile::kRows) * job.layout.spans, Tile::kThreads, job);
}

}  // namespace

void launch_tiled(const Job& job) { job.task.dtype == Dtype::kFloat64 ? launch_as<double>(job) : launch_as<float>(job); }

}  // namespace mmd
