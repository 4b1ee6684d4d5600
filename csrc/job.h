// What the host tells the kernels: one task of mmd_cuda/problem.py, its scratch layout and the call's pointers.
#pragma once
#include <cstdint>
#include <string>

namespace mmd {

// The values of these four are those of the Python enums and tables of the same names.
enum class Path : int { kSmall, kFew, kTiled, kLinear, kStreamed, kWide };
enum class Kind : int { kSweep, kMatrix, kPullback, kMedian };
enum class Family : int { kGaussian, kLaplace, kMatern32, kMatern52, kRationalQuadratic, kEnergy, kDistance, kPolynomial };
enum class Dtype : int { kFloat32, kFloat64, kFloat16, kBfloat16 };

constexpr int kMaxTerms = 64;
constexpr int kTile = 128;           // each side is padded to whole tiles, so no tile holds both x and y
constexpr int kSegmentTiles = 8;     // a float32 sum runs over at most this many tiles of columns
constexpr int kSmallRows = 512;      // of the pooled sample, on the small path
constexpr int kSmallTile = 8;        // rows and columns of a block of its first launch
constexpr int kSmallGroup = 4;       // rows of a block of its second
constexpr int kFewFeatures = 8;
constexpr int kMomentFeatures = 32;  // of a block of `sum_moments`
constexpr int kFinishRows = 32;      // of a block of `finish`
constexpr int kLinearRows = 32;      // of a block of `linear`
constexpr int kSketches = 64;        // rows that are searched for clumps
constexpr int kAlignment = 256;      // bytes, of every part of the scratch memory
constexpr int kHeaderBytes = 1024;
constexpr int kPlanBytes = 2048;
constexpr int kSelectionBytes = 17 << 10;

// Arrays of two are indexed by side: x, then y.
struct Task {
  Path path;
  Kind kind;
  Dtype dtype;
  int size[2], features;
  int rows[2];       // the leading rows that are swept
  int gradient[2];   // whether they get a gradient
  int visits[2][2];  // [row side][column side]: times the block counts in the loss; 0 skips it
  double coefficient[3];
  bool row_sums;
};

struct Profile {
  Family family;
  int terms;
  bool is_ladder, moment;
  double parameter[3];  // alpha; or degree, gamma and coef0
  double epsilon, scale[kMaxTerms], amplitude[kMaxTerms];
};

// One problem's scratch memory. It starts with the header for Triton; the other offsets are in bytes.
struct Layout {
  int tiles[2], swept_tiles[2];
  int width;          // features, padded to whole vectors
  int operand_width;  // of the float16 operands; 0 on the paths that have none
  bool split;         // into two float16 terms
  int moment_chunks;
  // The columns are dealt into rounds, each with a like share of x and of y, so that running sums stay as small as
  // their result. Span s of a row tile takes the rounds s, s + spans, and so on.
  int rounds, spans;
  int64_t plan, counters, losses;
  int64_t distances, tile_sums;                  // the small path
  int64_t moments, centre, points, weights;      // the other paths
  int64_t selection;                             // the median
  int64_t sums, pulls;                           // [spans][swept rows][2 or width]
  int64_t high, low, norms, limits, boosted, workspace;  // the tensor cores
  int64_t sketches;                              // a sweep on them; 0 otherwise
  int64_t bytes;
};

// Device pointers to contiguous arrays that lead with the batch axis; null where absent.
struct Call {
  int problems, device;
  void* stream;
  char* scratch;
  double fixed_bandwidth;
  const void* samples[2];
  const double *weights[2], *normalisers, *bandwidth, *mix;
  void *loss, *gradient;
  double* row_sums;
  void* matrix;  // or the cotangent, which need not be contiguous
  int64_t matrix_strides[3];
  bool precise;
  int pass;  // of the median, from 1
};

struct Job {
  Task task;
  Profile profile;
  Layout layout;
  Call call;
};

// The counters of a problem.
enum Counter { kBlocksDone, kRepairedBlocks };

Layout lay_out(const Task& task, int problems, int processors, int operand_width, bool split, int64_t workspace_bytes);

// Triton's kernels run between these two. On the other paths they follow each other at once.
void begin(const Job& job);
void end(const Job& job);

// Why the kernels cannot run on a device; empty if they can.
std::string probe(int device);

}  // namespace mmd
