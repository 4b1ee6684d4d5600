// Divides a task among blocks, and its scratch memory among arrays.
#include <algorithm>
#include <stdexcept>

#include "job.h"

namespace mmd {
namespace {

constexpr int64_t kSpanBytes = 64 << 20;  // for the partial results of all spans of a batch
constexpr int kBlocksPerProcessor = 8;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace

Layout lay_out(const Task& task, int problems, int processors, int operand_width, bool split, int64_t workspace_bytes) {
  Layout layout{};
  auto reserve = [&](int64_t bytes) {
    int64_t start = layout.bytes;
    layout.bytes += ceil_div(bytes, kAlignment) * kAlignment;
    return start;
  };
  reserve(kHeaderBytes);
  layout.plan = reserve(kPlanBytes);
  layout.counters = reserve(2 * sizeof(int));

  int64_t count = task.size[0] + task.size[1], d = task.features;
  if (task.path == Path::kSmall) {
    if (count > kSmallRows) throw std::invalid_argument("too many rows for the small path");
    int64_t tiles = ceil_div(count, kSmallTile);
    layout.distances = reserve(count * count * sizeof(double));
    layout.tile_sums = reserve(tiles * tiles * sizeof(double));
    layout.losses = reserve(ceil_div(count, kSmallGroup) * sizeof(double));
    return layout;
  }
  if (task.path == Path::kFew && d > kFewFeatures) throw std::invalid_argument("too many features for the few path");

  int64_t element = task.dtype == Dtype::kFloat64 ? 8 : 4, moment_blocks = problems * ceil_div(d, kMomentFeatures);
  int64_t worth_adding = std::max(std::min<int64_t>(count / 64, 64), count / 2048);  // one block adds up the chunks
  layout.moment_chunks = std::max<int64_t>(1, std::min(worth_adding, 4 * processors / moment_blocks));
  layout.moments = reserve(layout.moment_chunks * d * 2 * sizeof(double));
  layout.centre = reserve(d * element);
  if (task.path == Path::kLinear) {
    layout.losses = reserve(ceil_div(task.size[0], kLinearRows) * sizeof(double));
    return layout;
  }

  for (int side = 0; side < 2; ++side) {
    layout.tiles[side] = ceil_div(task.size[side], kTile);
    layout.swept_tiles[side] = ceil_div(task.rows[side], kTile);
  }
  int64_t rows = int64_t(layout.tiles[0] + layout.tiles[1]) * kTile;
  int64_t swept_tiles = layout.swept_tiles[0] + layout.swept_tiles[1], swept = swept_tiles * kTile;
  layout.width = ceil_div(d, 4) * 4;
  layout.operand_width = operand_width;
  layout.split = split;

  int64_t sum_bytes = task.kind == Kind::kSweep || operand_width ? swept * 2 * sizeof(double) : 0;
  int64_t pull_bytes = task.gradient[0] || task.gradient[1] ? swept * layout.width * element : 0;
  int64_t longer = std::max(layout.tiles[0], layout.tiles[1]);
  int64_t to_fill = ceil_div(kBlocksPerProcessor * processors, std::max<int64_t>(1, swept_tiles * problems));
  int64_t that_fit = kSpanBytes / std::max<int64_t>(1, problems * (sum_bytes + pull_bytes));
  layout.spans = task.path == Path::kWide ? 1 : std::clamp<int64_t>(std::min(to_fill, that_fit), 1, longer);
  layout.rounds = layout.spans * ceil_div(longer, kSegmentTiles * layout.spans);

  layout.losses = reserve((swept / kFinishRows + 1) * sizeof(double));
  layout.points = reserve(rows * layout.width * element);
  layout.weights = reserve(rows * element);
  layout.sums = reserve(layout.spans * sum_bytes);
  layout.pulls = reserve(layout.spans * pull_bytes);
  layout.selection = reserve(task.kind == Kind::kMedian ? kSelectionBytes : 0);
  if (operand_width) {
    layout.high = reserve(rows * operand_width * 2);
    layout.low = reserve(split ? rows * operand_width * 2 : 0);
    layout.norms = reserve(rows * sizeof(float));
    layout.limits = reserve(rows * sizeof(float));
    layout.boosted = reserve(rows * sizeof(float));
    if (task.kind == Kind::kSweep) layout.sketches = reserve(kSketches * 32 * sizeof(double));
    layout.workspace = reserve(workspace_bytes);
  }
  return layout;
}

}  // namespace mmd
