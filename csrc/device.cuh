// Launching, reductions and addressing that all kernels share. `blockIdx.y` is always the problem of the batch.
#pragma once
#include <cuda_runtime.h>

#include <stdexcept>

#include "job.h"

#define MMD_DEVICE __device__ __forceinline__
#define MMD_JOB const __grid_constant__ Job job

namespace mmd {

// One launcher for each kernel file.
void launch_small(const Job& job);
void launch_prepare(const Job& job);
void launch_few(const Job& job);
void launch_tiled(const Job& job);
void launch_linear(const Job& job);
void launch_matrix(const Job& job);
void launch_median(const Job& job);
void launch_finish(const Job& job);

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // clears it, so that the next call starts clean
  throw std::runtime_error(std::string("mmd_cuda: ") + cudaGetErrorString(error));
}

inline void launch(void (*kernel)(Job), int64_t blocks, int threads, const Job& job) {
  if (blocks >> 31) throw std::length_error("mmd_cuda: the problem needs more than 2^31 blocks");
  void* arguments[] = {const_cast<Job*>(&job)};
  auto stream = static_cast<cudaStream_t>(job.call.stream);
  if (blocks) check(cudaLaunchKernel(kernel, dim3(blocks, job.call.problems), dim3(threads), arguments, 0, stream));
}

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// The polynomial is not: its points keep their origin, its "spread" is about that, and no pair is too close.
__host__ __device__ inline bool is_radial(const Job& job) { return job.profile.family != Family::kPolynomial; }

// What one 16-byte load brings.
template <class T>
struct alignas(16) Vector {
  static constexpr int kSize = 16 / sizeof(T);
  T at[kSize];
};

template <class T>
MMD_DEVICE T* scratch(const Job& job, int64_t offset) {
  return reinterpret_cast<T*>(job.call.scratch + blockIdx.y * job.layout.bytes + offset);
}

// The sum over each aligned group of `kLanes` lanes, in all of them.
template <int kLanes = 32, class T>
MMD_DEVICE T warp_sum(T value) {
#pragma unroll
  for (int step = kLanes / 2; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

// The sum over the block, in all its threads.
MMD_DEVICE double block_sum(double value) {
  __shared__ double warps[32];
  value = warp_sum(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? warps[threadIdx.x % 32] : 0.0);
}

// A row's weight as the kernels use it, rounded to the compute type.
template <class T>
MMD_DEVICE T row_weight(const Job& job, int side, int row) {
  const double* weights = job.call.weights[side];
  return weights ? T(weights[int64_t(blockIdx.y) * job.task.size[side] + row]) : T(1);
}

// A side's total weight. The weights of 1 are summed apart, so that taking off one that dwarfs the rest loses no digits.
struct Total {
  double whole, fraction;
  MMD_DEVICE double without(double weight) const { return (whole - trunc(weight)) + (fraction - (weight - trunc(weight))); }
};

template <class T>
MMD_DEVICE T& matrix_entry(const Job& job, int row, int column) {
  const int64_t* strides = job.call.matrix_strides;
  return static_cast<T*>(job.call.matrix)[blockIdx.y * strides[0] + row * strides[1] + column * strides[2]];
}

// The cotangent that a pullback gives to a row of `side` against a column of the side that it visits.
template <class T>
MMD_DEVICE T pair_cotangent(const Job& job, int side, int row, int column) {
  if (!job.task.size[1]) return matrix_entry<T>(job, row, column) + matrix_entry<T>(job, column, row);
  return side ? matrix_entry<T>(job, column, row) : matrix_entry<T>(job, row, column);
}

}  // namespace mmd
