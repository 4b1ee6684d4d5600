// A kernel matrix by exact differences. That of a sample with itself is made from its upper triangle.
// After the tensor cores it is the repair: a block returns at once unless its tile starts with NaN.
#include "differences.cuh"
#include "radial.cuh"

namespace mmd {
namespace {

// A block writes one tile, and its mirror image if it lies wholly above the diagonal of a square matrix.
template <class T>
__global__ void __launch_bounds__(DifferenceTile<T>::kThreads, 2) matrix(MMD_JOB) {
  using Tile = DifferenceTile<T>;
  __shared__ Tile tile;
  const Plan<T>& plan = *scratch<Plan<T>>(job, job.layout.plan);
  int other = job.task.size[1] > 0, height = job.task.size[0], length = job.task.size[other];
  int across = ceil_div(length, Tile::kColumns);
  int first = blockIdx.x / across * Tile::kRows, start = blockIdx.x % across * Tile::kColumns;
  if (!other && start + Tile::kColumns <= first) return;
  if (job.layout.operand_width && !isnan(matrix_entry<T>(job, first, start))) return;

  T distances[Tile::kPairs], values[Tile::kPairs], falls[Tile::kPairs], factor = T(plan.height);
  tile.distances(packed_point<T>(job, 0, first), packed_point<T>(job, other, start), job.layout.width, distances);
  evaluate(job.profile, plan, distances, values, falls);
#pragma unroll
  for (int k = 0; k < Tile::kPairs; ++k) {
    int row = Tile::row(k), column = Tile::column(k);
    tile.pair(row, column) = values[k] *= factor;
    if (first + row < height && start + column < length) matrix_entry<T>(job, first + row, start + column) = values[k];
  }
  if (other || start <= first) return;
  __syncthreads();
  for (int k = threadIdx.x; k < Tile::kRows * Tile::kColumns; k += Tile::kThreads) {
    int row = k % Tile::kRows, column = k / Tile::kRows;
    if (start + column < length) matrix_entry<T>(job, start + column, first + row) = tile.pair(row, column);
  }
}

template <class T>
void launch_as(const Job& job) {
  using Tile = DifferenceTile<T>;
  int height = job.task.size[0], length = job.task.size[1] ? job.task.size[1] : height;
  launch(matrix<T>, int64_t(ceil_div(height, Tile::kRows)) * ceil_div(length, Tile::kColumns), Tile::kThreads, job);
}

}  // namespace

void launch_matrix(const Job& job) { job.task.dtype == Dtype::kFloat64 ? launch_as<double>(job) : launch_as<float>(job); }

}  // namespace mmd
