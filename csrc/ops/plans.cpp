// The schemas of the operators on plans, and the query. It lives in the CPU's library so that plans
// can be tested where there is no GPU. cuda.cpp implements the two that set something.
#include "ops/plans.h"

#include "cuda/chunk_scan/planner.h"
#include "ops/call.h"

namespace ssm::ops {
namespace {

int64_t take_positive(Fields& given, const std::string& name, int64_t fallback) {
  const int64_t value = given.take(name, fallback);
  if (value < 1) throw std::runtime_error(name + " must be positive");
  return value;
}

std::string selective_scan_plan(Fields& given, DType dtype, const cuda::Device& device,
                                const runners::Overrides& overrides) {
  cuda::selective_scan::Workload work{};
  work.shape.batch = work.shape.state_rows = given.take("batch");
  work.shape.dim = given.take("dim");
  work.shape.length = given.take("length");
  work.shape.states = given.take("states");
  work.shape.groups = take_positive(given, "groups", 1);
  work.result_type = dtype;
  work.backward = given.take("backward");
  work.pipelined = given.take("pipelined", 1);
  work.packed_io = given.take("packed_io");
  work.plain_rows = given.take("plain_rows", 1);
  given.require_all_taken();
  return runners::describe(cuda::selective_scan::plan_workload(work, device, overrides));
}

// The plan of the backward pass includes that of the forward pass.
std::string chunk_scan_plan(Fields& given, DType dtype, const cuda::Device& device,
                            const runners::Overrides& overrides) {
  cuda::chunk_scan::Workload work{};
  work.shape.batch = work.shape.state_rows = given.take("batch");
  work.shape.length = given.take("length");
  work.shape.heads = given.take("heads");
  work.shape.head_dim = given.take("head_dim");
  work.shape.states = given.take("states");
  work.shape.groups = take_positive(given, "groups", 1);
  work.type = dtype;
  work.chunks = ceil_div(work.shape.length, cuda::chunk_scan::kChunkSteps);
  work.edge_rows = given.take("edge_rows");
  work.gated = given.take("gated");
  work.may_join_rows = given.take("may_join_rows") && work.chunks > 0;
  work.sequences = given.take("sequences", 1);
  work.batch_invariant = overrides.batch_invariant;
  given.require_all_taken();
  return runners::describe(cuda::chunk_scan::Planner(work, device, overrides).backward());
}

std::string cuda_plan(std::string name, ScalarType dtype, std::string problem, std::string forced) {
  Fields given(problem);
  cuda::Device device;
  device.multiprocessors = static_cast<int>(take_positive(given, "multiprocessors", 0));
  device.shared_bytes = static_cast<int>(take_positive(given, "shared_bytes", 0));
  device.hopper = given.take("hopper");
  runners::Overrides overrides = parse_overrides(forced);
  overrides.batch_invariant = given.take("batch_invariant");
  if (name == "selective_scan")
    return selective_scan_plan(given, dtype_of(dtype), device, overrides);
  if (name == "chunk_scan") return chunk_scan_plan(given, dtype_of(dtype), device, overrides);
  throw std::runtime_error("name must be selective_scan or chunk_scan, got " + name);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ssm_cuda, m) {
  m.def("_force_plans(str overrides) -> ()");
  m.def("_set_batch_invariant(bool enabled) -> ()");
  m.def("_cuda_plan(str name, ScalarType dtype, str problem, str overrides) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(ssm_cuda, CompositeExplicitAutograd, m) {
  m.impl("_cuda_plan", TORCH_BOX(&cuda_plan));
}

}  // namespace ssm::ops
