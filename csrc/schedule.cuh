// Where the packed points and the spans' partial results lie, and which rows and columns a block takes.
#pragma once
#include "device.cuh"

namespace mmd {

MMD_DEVICE int64_t packed_slot(const Job& job, int side, int row) { return side * job.layout.tiles[0] * kTile + row; }

template <class T>
MMD_DEVICE T* packed_point(const Job& job, int side, int row) {
  return scratch<T>(job, job.layout.points) + packed_slot(job, side, row) * job.layout.width;
}

template <class T>
MMD_DEVICE T* packed_weight(const Job& job, int side, int row) {
  return scratch<T>(job, job.layout.weights) + packed_slot(job, side, row);
}

__host__ __device__ inline int swept_rows(const Job& job) {
  return (job.layout.swept_tiles[0] + job.layout.swept_tiles[1]) * kTile;
}

MMD_DEVICE int64_t span_slot(const Job& job, int span, int side, int row) {
  return int64_t(span) * swept_rows(job) + side * job.layout.swept_tiles[0] * kTile + row;
}

// A row's sums of w_j k over the span's columns of x and of y.
MMD_DEVICE double* span_sums(const Job& job, int span, int side, int row) {
  return scratch<double>(job, job.layout.sums) + span_slot(job, span, side, row) * 2;
}

template <class T>
MMD_DEVICE T* span_pulls(const Job& job, int span, int side, int row) {
  return scratch<T>(job, job.layout.pulls) + span_slot(job, span, side, row) * job.layout.width;
}

// `blockIdx.x` counts strips of swept rows first, and then parts: spans, or chunks of features.
struct Strip {
  int side, first, part;
};

MMD_DEVICE Strip own_strip(const Job& job, int height) {
  int strips = swept_rows(job) / height, row = blockIdx.x % strips * height, x_rows = job.layout.swept_tiles[0] * kTile;
  int side = row >= x_rows;
  return {side, row - side * x_rows, int(blockIdx.x / strips)};
}

// Steps through a span's rounds, x's columns and then y's in each, past those that the rows do not visit.
struct Segments {
  const Job& job;
  int row_side, round, side = 1, start = 0, stop = 0;

  MMD_DEVICE Segments(const Job& job, int row_side, int span) : job(job), row_side(row_side), round(span - job.layout.spans) {}

  MMD_DEVICE bool advance() {
    do {
      round += side * job.layout.spans, side = 1 - side;
      if (round >= job.layout.rounds) return false;
      start = round * job.layout.tiles[side] / job.layout.rounds * kTile;
      stop = (round + 1) * job.layout.tiles[side] / job.layout.rounds * kTile;
    } while (start == stop || !job.task.visits[row_side][side]);
    return true;
  }
};

}  // namespace mmd
