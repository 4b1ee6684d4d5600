// The order of launches on each path, on the call's device.
#include "device.cuh"

namespace mmd {
namespace {

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

__global__ void nothing() {}

}  // namespace

void begin(const Job& job) {
  DeviceGuard guard(job.call.device);
  job.task.path == Path::kSmall ? launch_small(job) : launch_prepare(job);
}

void end(const Job& job) {
  if (job.task.path == Path::kSmall) return;
  DeviceGuard guard(job.call.device);
  if (job.task.path == Path::kLinear) return launch_linear(job);
  if (job.task.kind == Kind::kMatrix) return launch_matrix(job);
  if (job.task.kind == Kind::kMedian) return launch_median(job);
  if (is_radial(job)) job.task.path == Path::kFew ? launch_few(job) : launch_tiled(job);
  launch_finish(job);
}

std::string probe(int device) {
  try {
    DeviceGuard guard(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, nothing));
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace mmd
