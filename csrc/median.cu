// The lower median of D over the pairs i < j of rows with weight. mmd_cuda/median.py is its twin, and has the method.
#include <cstring>
#include <type_traits>

#include "differences.cuh"
#include "plan.cuh"

namespace mmd {
namespace {

constexpr int kThreads = 256, kDigit = 11, kBins = 1 << kDigit, kOwnBins = kBins / kThreads;
using Count = unsigned long long;

template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

// The digits found so far, the answer's rank among the distances that start with them, and the next digit's counts.
struct Selection {
  Count prefix, rank, counts[kBins];
};
static_assert(sizeof(Selection) <= kSelectionBytes);

template <class T>
constexpr int kPasses = ceil_div(8 * sizeof(T), kDigit);

// A block counts the next digit for one strip of rows against every `spans`-th tile of the columns after it.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) count_digits(MMD_JOB) {
  using Tile = DifferenceTile<T>;
  __shared__ Tile tile;
  __shared__ unsigned counts[kBins];
  Selection& selection = *scratch<Selection>(job, job.layout.selection);
  auto [side, first, span] = own_strip(job, Tile::kRows);
  int shift = (kPasses<T> - job.call.pass) * kDigit;
  Bits<T> prefix = selection.prefix;
  const T* weights = packed_weight<T>(job, 0, 0);
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) counts[bin] = 0;
  for (int start = (first / Tile::kColumns + span) * Tile::kColumns; start < job.task.size[0];
       start += job.layout.spans * Tile::kColumns) {
    T distances[Tile::kPairs];
    tile.distances(packed_point<T>(job, 0, first), packed_point<T>(job, 0, start), job.layout.width, distances);
#pragma unroll
    for (int k = 0; k < Tile::kPairs; ++k) {
      int row = first + Tile::row(k), column = start + Tile::column(k);
      Bits<T> bits;
      memcpy(&bits, &distances[k], sizeof(T));
      bits >>= shift;
      if (row < column && weights[row] != 0 && weights[column] != 0 && bits >> kDigit == prefix) atomicAdd(counts + bits % kBins, 1u);
    }
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
    if (counts[bin]) atomicAdd(selection.counts + bin, Count(counts[bin]));
  }
}

// One block takes the digit that holds the rank, and clears the counts. After the last pass it stores the bandwidth.
template <class T>
__global__ void __launch_bounds__(kThreads) pick_digit(MMD_JOB) {
  __shared__ Count counts[kBins], groups[kThreads];
  Selection& selection = *scratch<Selection>(job, job.layout.selection);
  int pass = job.call.pass;
  groups[threadIdx.x] = 0;
  for (int bin = threadIdx.x * kOwnBins; bin < (threadIdx.x + 1) * kOwnBins; ++bin) {
    groups[threadIdx.x] += counts[bin] = pass ? selection.counts[bin] : 0;
    selection.counts[bin] = 0;
  }
  Count total = block_sum(groups[threadIdx.x]);
  if (threadIdx.x != 0) return;

  Count rank = pass > 1 ? selection.rank : (total - 1) / 2;
  int digit = 0;
  if (total) {
    for (; groups[digit / kOwnBins] <= rank; digit += kOwnBins) rank -= groups[digit / kOwnBins];
    for (; counts[digit] <= rank; ++digit) rank -= counts[digit];
  }
  selection.rank = rank, selection.prefix = pass ? selection.prefix << kDigit | digit : 0;
  if (pass < kPasses<T>) return;

  const Plan<T>& plan = *scratch<Plan<T>>(job, job.layout.plan);
  Bits<T> bits = selection.prefix;
  T distance;
  memcpy(&distance, &bits, sizeof(T));
  double median = distance / plan.unit / plan.unit;
  store_loss<T>(job, (median > 0 && isfinite(median) ? median : plan.spread) * plan.height);
}

template <class T>
void launch_as(Job job) {
  for (job.call.pass = 0; job.call.pass <= kPasses<T>; ++job.call.pass) {
    int64_t blocks = int64_t(swept_rows(job) / DifferenceTile<T>::kRows) * job.layout.spans;
    if (job.call.pass) launch(count_digits<T>, blocks, kThreads, job);
    launch(pick_digit<T>, 1, kThreads, job);
  }
}

}  // namespace

void launch_median(const Job& job) { job.task.dtype == Dtype::kFloat64 ? launch_as<double>(job) : launch_as<float>(job); }

}  // namespace mmd
