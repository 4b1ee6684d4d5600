// Stands in for <cuda_runtime.h>, so that g++ builds the unchanged .cu files and runs them on the CPU.
//
// Blocks run one after another, and each thread is a fiber that runs until it must wait. So a missing barrier gives a
// wrong answer in one of the two orders (FIBERS_REVERSED=1 selects the other), and a barrier that some threads never
// reach throws. Races between blocks and the rounding of approximate instructions are not modelled.
#pragma once
#include <math.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx, blockDim;
using std::max, std::min;

namespace fibers {

constexpr size_t kStackBytes = 128 << 10;
enum class Wait { kNothing, kWarp, kBlock, kNextBlock };

struct Fiber {
  jmp_buf context;
  std::vector<char> stack;
  Wait wait = Wait::kNextBlock;
  uint64_t offered = 0, exchanged = 0;
};

inline Fiber threads[1024];
inline jmp_buf scheduler;
inline std::function<void()> kernel;
inline bool any_offered;

inline void wait_for(Wait wait) {
  Fiber& self = threads[threadIdx.x];
  self.wait = wait;
  if (!_setjmp(self.context)) _longjmp(scheduler, 1);
}

// A fiber is made once and serves every block. _setjmp switches without the system call of swapcontext.
__attribute__((noinline)) inline void resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  Fiber& fiber = threads[thread];
  if (!fiber.stack.empty()) _longjmp(fiber.context, 1);
  fiber.stack.resize(kStackBytes);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fiber.stack.data(), 0, kStackBytes};
  makecontext(&start, [] { for (;;) kernel(), wait_for(Wait::kNextBlock); }, 0);
  setcontext(&start);
}

inline unsigned count_waiting(unsigned first, unsigned count, Wait wait) {
  return std::count_if(threads + first, threads + first + count, [&](const Fiber& fiber) { return fiber.wait == wait; });
}

inline void run_warp(unsigned first, bool reversed) {
  for (;;) {
    for (unsigned k = 0; k < 32; ++k) {
      unsigned thread = first + (reversed ? 31 - k : k);
      if (threads[thread].wait == Wait::kNothing) resume(thread);
    }
    unsigned arrived = count_waiting(first, 32, Wait::kWarp);
    if (!arrived) return;
    if (arrived < 32) throw std::logic_error("a shuffle that part of the warp never reaches");
    for (Fiber* fiber = threads + first; fiber < threads + first + 32; ++fiber) {
      fiber->exchanged = fiber->offered, fiber->wait = Wait::kNothing;
    }
  }
}

inline void run_block(bool reversed) {
  for (;;) {
    for (unsigned k = 0; k < blockDim.x; ++k) threads[k].wait = Wait::kNothing;
    for (unsigned k = 0; k < blockDim.x; k += 32) run_warp(reversed ? blockDim.x - 32 - k : k, reversed);
    unsigned arrived = count_waiting(0, blockDim.x, Wait::kBlock);
    if (!arrived) return;
    if (arrived < blockDim.x) throw std::logic_error("a barrier that part of the block never reaches");
    any_offered = std::any_of(threads, threads + blockDim.x, [](const Fiber& fiber) { return fiber.offered; });
  }
}

}  // namespace fibers

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
struct cudaFuncAttributes {};

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t) {
  if (!grid.x || !grid.y || grid.y > 65535 || block.x % 32 || block.x > 1024) return cudaErrorInvalidConfiguration;
  bool reversed = std::getenv("FIBERS_REVERSED");
  fibers::kernel = [=] { kernel(*static_cast<Argument*>(arguments[0])); };
  blockDim = block;
  for (uint64_t blocks = uint64_t(grid.x) * grid.y, k = 0; k < blocks; ++k) {
    uint64_t index = reversed ? blocks - 1 - k : k;
    blockIdx = dim3(index % grid.x, index / grid.x);
    fibers::run_block(reversed);
  }
  return cudaSuccess;
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }

inline bool __syncthreads_or(bool vote) {
  fibers::threads[threadIdx.x].offered = vote;
  fibers::wait_for(fibers::Wait::kBlock);
  return fibers::any_offered;
}
inline void __syncthreads() { __syncthreads_or(false); }
inline void __threadfence() {}

template <class T>
T __shfl_xor_sync(unsigned, T value, int lanes) {
  std::memcpy(&fibers::threads[threadIdx.x].offered, &value, sizeof value);
  fibers::wait_for(fibers::Wait::kWarp);
  std::memcpy(&value, &fibers::threads[threadIdx.x ^ lanes].exchanged, sizeof value);
  return value;
}

template <class T>
T atomicAdd(T* at, T value) { return std::exchange(*at, *at + value); }
inline int atomicMin(int* at, int value) { return std::exchange(*at, min(*at, value)); }
inline double __ldcg(const double* at) { return *at; }
inline double rsqrt(double x) { return 1 / sqrt(x); }

inline float __uint_as_float(unsigned bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
