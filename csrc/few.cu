// Few features: exact differences between rows in registers and columns that the whole warp reads at once.
#include "radial.cuh"
#include "schedule.cuh"

namespace mmd {
namespace {

constexpr int kWarps = 4, kRows = kTile / 32, kColumns = kTile / kWarps;
template <class T, int kFeatures>  // as many as a processor's registers hold
constexpr int kResidentBlocks = sizeof(T) == 8 ? 2 : kFeatures <= 3 ? 5 : kFeatures == 4 ? 4 : 3;

template <class T, int kFeatures>
MMD_DEVICE void load_point(const T* source, T (&point)[kFeatures]) {
  constexpr int kSize = Vector<T>::kSize;
#pragma unroll
  for (int v = 0; v < ceil_div(kFeatures, kSize); ++v) {
    Vector<T> vector = reinterpret_cast<const Vector<T>*>(source)[v];
#pragma unroll
    for (int k = 0; k < kSize; ++k) {
      if (v * kSize + k < kFeatures) point[v * kSize + k] = vector.at[k];
    }
  }
}

// Adds 32 columns to a thread's rows. `kPlain` says that the kernel is the ladder and that no column is one of the
// rows. Otherwise the thread's row r is the column `own_column + 32 r`, counted from the first of these.
template <bool kPlain, bool kGradient, class T, int kFeatures>
MMD_DEVICE void add_columns(const Job& job, const Plan<T>& plan, const T* points, const T* weights, int own_column,
                            const T (&own)[kRows][kFeatures], T (&sums)[kRows], T (&pulls)[kRows][kFeatures]) {
  constexpr int kRun = sizeof(T) == 4 ? 8 : kColumns;  // of one sum of values, since equal terms round all one way
  T widest_rate = kPlain ? plan.rate[4] : 0;
#pragma unroll 1
  for (int run = 0; run < kColumns; run += kRun) {
    T run_sums[kRows] = {};
#pragma unroll(kPlain ? 4 : 1)
    for (int column = run; column < run + kRun; ++column, points += ceil_div(kFeatures, 4) * 4) {
      T point[kFeatures], differences[kRows][kFeatures], distances[kRows] = {}, values[kRows], falls[kRows];
      load_point(points, point);
      T weight = *weights++;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int c = 0; c < kFeatures; ++c) {
          differences[r][c] = point[c] - own[r][c];
          distances[r] += differences[r][c] * differences[r][c];
        }
        if constexpr (kPlain) ladder(distances[r], widest_rate, values[r], falls[r]);
      }
      if constexpr (!kPlain) evaluate(job.profile, plan, distances, values, falls);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (kPlain || column != own_column + 32 * r) run_sums[r] += weight * values[r];
        if constexpr (kGradient) {
#pragma unroll
          for (int c = 0; c < kFeatures; ++c) pulls[r][c] += weight * falls[r] * differences[r][c];
        }
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) sums[r] += run_sums[r];
  }
}

// A block sweeps one tile of rows over one span. A lane holds 4 rows, and each warp takes a quarter of every tile of
// columns.
template <class T, int kFeatures>
__global__ void __launch_bounds__(32 * kWarps, kResidentBlocks<T, kFeatures>) few(MMD_JOB) {
  __shared__ double shared_sums[kWarps][kTile][2];
  __shared__ T shared_pulls[kWarps][kFeatures][kTile];
  const Plan<T>& plan = *scratch<Plan<T>>(job, job.layout.plan);
  auto [side, first, span] = own_strip(job, kTile);
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  bool with_gradient = job.task.gradient[side], is_ladder = plan.is_ladder;
  T own[kRows][kFeatures], pulls[kRows][kFeatures] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    load_point(packed_point<T>(job, side, first + lane + 32 * r), own[r]);
    shared_sums[warp][lane + 32 * r][0] = shared_sums[warp][lane + 32 * r][1] = 0;
  }

  for (Segments segment(job, side, span); segment.advance();) {
    int other = segment.side;
    Factor<T> coefficient(plan.coefficient[side + other]);
    T segment_sums[kRows] = {};
    for (int tile = segment.start; tile < segment.stop; tile += kTile) {
      int column = tile + warp * kColumns, own_column = other == side ? first + lane - column : -kTile;
      const T *points = packed_point<T>(job, other, column), *weights = packed_weight<T>(job, other, column);
      T tile_sums[kRows] = {}, tile_pulls[kRows][kFeatures] = {};
      if (!is_ladder || (other == side && tile == first)) {
        add_columns<false, true>(job, plan, points, weights, own_column, own, tile_sums, tile_pulls);
      } else if (with_gradient) {
        add_columns<true, true>(job, plan, points, weights, own_column, own, tile_sums, tile_pulls);
      } else {
        add_columns<true, false>(job, plan, points, weights, own_column, own, tile_sums, tile_pulls);
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        segment_sums[r] += tile_sums[r];
#pragma unroll
        for (int c = 0; c < kFeatures; ++c) pulls[r][c] += coefficient * tile_pulls[r][c];
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) shared_sums[warp][lane + 32 * r][other] += segment_sums[r];
  }

#pragma unroll
  for (int k = 0; k < kRows * kFeatures; ++k) {
    shared_pulls[warp][k % kFeatures][lane + 32 * (k / kFeatures)] = pulls[k / kFeatures][k % kFeatures];
  }
  __syncthreads();
  int row = first + threadIdx.x;
  for (int other = 0; other < 2; ++other) {
    double sum = 0;
    for (int k = 0; k < kWarps; ++k) sum += shared_sums[k][threadIdx.x][other];
    span_sums(job, span, side, row)[other] = sum;
  }
  for (int c = 0; with_gradient && c < kFeatures; ++c) {
    T pull = 0;
    for (int k = 0; k < kWarps; ++k) pull += shared_pulls[k][c][threadIdx.x];
    span_pulls<T>(job, span, side, row)[c] = pull * *packed_weight<T>(job, side, row);
  }
}

}  // namespace

void launch_few(const Job& job) {
  int d = job.task.features;
  auto kernel = d <= 2 ? few<float, 2> : d == 3 ? few<float, 3> : d == 4 ? few<float, 4> : few<float, kFewFeatures>;
  if (job.task.dtype == Dtype::kFloat64) kernel = d <= 4 ? few<double, 4> : few<double, kFewFeatures>;
  launch(kernel, int64_t(swept_rows(job) / kTile) * job.layout.spans, 32 * kWarps, job);
}

}  // namespace mmd
