// Adds up the spans' partial results into the gradient, the row sums and the loss.
#include "plan.cuh"
#include "schedule.cuh"

namespace mmd {
namespace {

constexpr int kThreads = 256, kFeatures = 64;

// A block takes 32 swept rows and 64 features. The blocks of the first features also take the rows' sums.
template <class T>
__global__ void __launch_bounds__(kThreads) finish(MMD_JOB) {
  const Task& task = job.task;
  const Plan<T>& plan = *scratch<Plan<T>>(job, job.layout.plan);
  auto [side, first, chunk] = own_strip(job, kFinishRows);
  int rows = min(kFinishRows, task.rows[side] - first), features = min(kFeatures, task.features - chunk * kFeatures);
  for (int k = threadIdx.x; task.gradient[side] && k < rows * features; k += kThreads) {
    int row = first + k / features, c = chunk * kFeatures + k % features;
    T pull = 0;
#pragma unroll 4
    for (int span = 0; span < job.layout.spans; ++span) pull += span_pulls<T>(job, span, side, row)[c];
    gradient_row<T>(job, side, row)[c] = T(pull * plan.gain);
  }
  if (task.kind != Kind::kSweep || chunk != 0) return;

  double loss = 0;
  if (int row = first + threadIdx.x / 2, other = threadIdx.x % 2; row < first + rows) {
    double sum = 0;
#pragma unroll 4
    for (int span = 0; span < job.layout.spans; ++span) sum += span_sums(job, span, side, row)[other];
    loss = settle_row(job, plan, side, row, other, sum);
  }
  add_to_loss<T>(job, loss, blockIdx.x, swept_rows(job) / kFinishRows);
}

}  // namespace

void launch_finish(const Job& job) {
  int chunks = job.task.gradient[0] || job.task.gradient[1] ? ceil_div(job.task.features, kFeatures) : 1;
  auto kernel = job.task.dtype == Dtype::kFloat64 ? finish<double> : finish<float>;
  launch(kernel, int64_t(swept_rows(job) / kFinishRows) * chunks, kThreads, job);
}

}  // namespace mmd
