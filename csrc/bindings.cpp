// The Python module. It takes addresses and numbers, so it does not link libtorch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <vector>

#include "job.h"

namespace py = pybind11;
using namespace mmd;

namespace {

using Pair = std::array<int, 2>;
using Address = uintptr_t;

template <class T>
T* at(Address address) { return reinterpret_cast<T*>(address); }

Task make_task(int path, int kind, int dtype, Pair size, int features, Pair rows, Pair gradient,
               std::array<Pair, 2> visits, std::array<double, 3> coefficient, bool row_sums) {
  return {Path(path), Kind(kind), Dtype(dtype), {size[0], size[1]}, features, {rows[0], rows[1]},
          {gradient[0], gradient[1]}, {{visits[0][0], visits[0][1]}, {visits[1][0], visits[1][1]}},
          {coefficient[0], coefficient[1], coefficient[2]}, row_sums};
}

Profile make_profile(int family, const std::vector<double>& scales, const std::vector<double>& amplitudes,
                     std::array<double, 3> parameter, double epsilon, bool is_ladder, bool moment) {
  if (scales.size() > kMaxTerms || scales.size() != amplitudes.size()) throw py::value_error("bad count of kernel terms");
  Profile profile{Family(family), int(scales.size()), is_ladder, moment, {parameter[0], parameter[1], parameter[2]}, epsilon, {}, {}};
  std::copy(scales.begin(), scales.end(), profile.scale);
  std::copy(amplitudes.begin(), amplitudes.end(), profile.amplitude);
  return profile;
}

Job make_job(const Task& task, const Profile& profile, int problems, int processors, int operand_width, bool split,
             int64_t workspace_bytes) {
  return {task, profile, lay_out(task, problems, processors, operand_width, split, workspace_bytes), {}};
}

// `tensors` holds the addresses of the fields of `Operands` and then of `Buffers`. `between` launches Triton's kernels.
void run(Job job, int problems, std::pair<int, Address> place, Address scratch, std::array<Address, 11> tensors,
         std::array<int64_t, 3> strides, double bandwidth, bool precise, const py::object& between) {
  auto doubles = [&](int k) { return at<double>(tensors[k]); };
  auto anything = [&](int k) { return at<void>(tensors[k]); };
  job.call = {problems, place.first, at<void>(place.second), at<char>(scratch), bandwidth,
              {anything(0), anything(1)}, {doubles(2), doubles(3)}, doubles(4), doubles(5), doubles(6),
              anything(7), anything(8), doubles(9), anything(10), {strides[0], strides[1], strides[2]}, precise, 0};
  begin(job);
  if (!between.is_none()) between();
  end(job);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::class_<Task>(module, "Task", py::module_local()).def(py::init(&make_task));
  py::class_<Profile>(module, "Profile", py::module_local()).def(py::init(&make_profile));
  py::class_<Job>(module, "Job", py::module_local())
      .def(py::init(&make_job))
      .def("run", &run)
      .def_property_readonly("bytes", [](const Job& job) { return job.layout.bytes; })
      .def_property_readonly("spans", [](const Job& job) { return job.layout.spans; })
      .def_property_readonly("repairs_at", [](const Job& job) { return job.layout.counters + kRepairedBlocks * sizeof(int); });
  module.def("probe", &probe);
}
