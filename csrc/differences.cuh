// A block of squared distances by exact differences, for any count of features, through shared memory.
#pragma once
#include "schedule.cuh"

namespace mmd {

template <class T>
struct DifferenceTile {
  static constexpr int kThreads = 256;
  static constexpr int kRows = 256 / sizeof(T), kColumns = 64;
  static constexpr int kVectors = 8, kSize = Vector<T>::kSize, kFeatures = kVectors * kSize;  // of one chunk
  static constexpr int kOwnRows = kRows / 16, kOwnColumns = kColumns / 16, kPairs = kOwnRows * kOwnColumns;

  // The extra vector of each row keeps the rows in different banks.
  Vector<T> rows[kRows][kVectors + 1], columns[kColumns][kVectors + 1];
  Vector<T> pairs[kRows][kColumns / kSize + 1];

  // The row and column of the thread's k-th pair.
  static MMD_DEVICE int row(int k) { return threadIdx.x / 16 + 16 * (k / kOwnColumns); }
  static MMD_DEVICE int column(int k) { return threadIdx.x % 16 + 16 * (k % kOwnColumns); }

  MMD_DEVICE T& pair(int row, int column) { return pairs[row][column / kSize].at[column % kSize]; }

  // Copies one chunk of the features of `kCount` packed points.
  template <int kCount>
  static MMD_DEVICE void stage(const T* points, int width, int chunk, Vector<T> (&target)[kCount][kVectors + 1]) {
    int vector = threadIdx.x % kVectors, feature = chunk + vector * kSize;
#pragma unroll
    for (int k = 0; k < kCount; k += kThreads / kVectors) {
      int point = k + threadIdx.x / kVectors;
      if (feature < width) target[point][vector] = *reinterpret_cast<const Vector<T>*>(points + int64_t(point) * width + feature);
    }
  }

  // All threads call it. Each chunk is summed apart, which keeps the rounding of wide rows low.
  MMD_DEVICE void distances(const T* row_points, const T* column_points, int width, T (&totals)[kPairs]) {
#pragma unroll
    for (int k = 0; k < kPairs; ++k) totals[k] = 0;
    for (int chunk = 0; chunk < width; chunk += kFeatures) {
      __syncthreads();
      stage(row_points, width, chunk, rows);
      stage(column_points, width, chunk, columns);
      __syncthreads();
      T sums[kPairs] = {};
#pragma unroll 2
      for (int vector = 0; vector < min(kVectors, (width - chunk) / kSize); ++vector) {
#pragma unroll
        for (int k = 0; k < kPairs; ++k) {
          Vector<T> a = rows[row(k)][vector], b = columns[column(k)][vector];
#pragma unroll
          for (int c = 0; c < kSize; ++c) sums[k] += (a.at[c] - b.at[c]) * (a.at[c] - b.at[c]);
        }
      }
#pragma unroll
      for (int k = 0; k < kPairs; ++k) totals[k] += sums[k];
    }
  }
};

}  // namespace mmd
