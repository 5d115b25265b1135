// The operators on the CPU.
#include <torch/csrc/stable/ops.h>

#include "cpu/causal_conv1d/launch.h"
#include "cpu/chunk_scan/launch.h"
#include "cpu/common/isa.h"
#include "cpu/gamma/launch.h"
#include "cpu/linear_scan/launch.h"
#include "cpu/pool/launch.h"
#include "cpu/rms_norm/launch.h"
#include "cpu/s5/launch.h"
#include "cpu/selective_scan/launch.h"
#include "cpu/state_update/launch.h"
#include "cuda/chunk_scan/plan.h"
#include "cuda/selective_scan/plan.h"
#include "ops/causal_conv1d.h"
#include "ops/chunk_scan.h"
#include "ops/chunk_stages.h"
#include "ops/gamma.h"
#include "ops/linear_scan.h"
#include "ops/rms_norm.h"
#include "ops/s5.h"
#include "ops/scan_updates.h"
#include "ops/selective_scan.h"
#include "ops/state_update.h"

namespace ssm::ops {
namespace {

// Their functions are told apart by the type of the params.
namespace cpu_kernels {
using namespace cpu::causal_conv1d;
using namespace cpu::chunk_scan;
using namespace cpu::gamma;
using namespace cpu::linear_scan;
using namespace cpu::pool;
using namespace cpu::rms_norm;
using namespace cpu::s5;
using namespace cpu::selective_scan;
using namespace cpu::state_update;
}  // namespace cpu_kernels

struct CpuDevice : CopiesStates {
  static void check_indices(const Call& call, const Sequences& sequences, int64_t length) {
    call.check().offsets(sequences.cu_seqlens, length);
  }

  static void check_routes(const Call& call, const Slots& slots, const TensorView& state,
                           int64_t rows) {
    if (!slots.state_indices.present() && !slots.dst_indices.present()) return;
    call.with_workspace(state.size[0] * sizeof(int64_t), [&](void* memory) {
      ssm::check_routes(call.check(), slots, state, rows, static_cast<int64_t*>(memory));
    });
  }

  template <typename Params>
  static void run(const Call& call, const Tensor&, const Params& params) {
    // OpenMP's own setting is per thread, and a new Python thread has not had torch's applied.
    const auto plan = cpu_kernels::plan(params, torch::stable::get_num_threads());
    call.with_workspace(cpu_kernels::workspace_bytes(params, plan),
                        [&](void* memory) { cpu_kernels::run(params, plan, memory); });
  }
};

// The active instruction set and the best one.
std::tuple<int64_t, int64_t> cpu_isa() {
  return {static_cast<int64_t>(cpu::active_isa()), static_cast<int64_t>(cpu::best_isa())};
}

void set_cpu_isa(int64_t isa) { cpu::set_isa(static_cast<cpu::Isa>(isa)); }

// These two live in this library so that plans can be tested where there is no GPU.
std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t> selective_scan_cuda_plan(
    int64_t batch, int64_t dim, int64_t length, int64_t states, int64_t groups,
    int64_t multiprocessors, int64_t shared_bytes, bool backward) {
  namespace kernels = cuda::selective_scan;
  if (groups < 1 || multiprocessors < 1) Checker("plan").fail("counts must be positive");
  const kernels::Shape shape{batch, dim, length, states, groups, batch};
  const cuda::Device device{static_cast<int>(multiprocessors), static_cast<int>(shared_bytes)};
  const kernels::Plan plan = backward ? kernels::plan_backward(shape, device)
                                      : kernels::plan_forward(shape, device, /*may_relay=*/true);
  return {plan.lane_states, plan.slices, plan.segments, plan.segment_tiles, plan.relay_blocks};
}

// In the order of tests/chunk_scan/test_chunk_plan.py.
std::vector<int64_t> chunk_scan_cuda_plan(int64_t batch, int64_t length, int64_t heads,
                                          int64_t head_dim, int64_t states, int64_t groups,
                                          ScalarType dtype, bool gated, int64_t multiprocessors,
                                          int64_t shared_bytes, bool hopper) {
  namespace kernels = cuda::chunk_scan;
  if (groups < 1 || multiprocessors < 1) Checker("plan").fail("counts must be positive");
  const kernels::Workload work{{batch, length, heads, head_dim, groups, states, batch},
                               dtype_of(dtype),
                               ceil_div(length, kernels::kChunkSteps),
                               0,
                               gated};
  const cuda::Device device{static_cast<int>(multiprocessors), static_cast<int>(shared_bytes),
                            hopper};
  const kernels::Plan p = kernels::Planner(work, device, {}).backward();
  std::vector<int64_t> values{
      p.hopper,      p.slices,       p.slice_states(), p.forward.block_strips, p.forward.segments,
      p.span_chunks, p.round_groups, p.round_strips,   p.part_strips,          p.checkpoint_states};
  for (const auto& ring : {p.forward.pipeline, p.forward.summary, p.sweep.pipeline, p.adjoint}) {
    values.insert(values.end(), {ring.stages, ring.shared_bytes});
  }
  return values;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ssm_cuda, CPU, m) {
  SelectiveScan<CpuDevice>::implement(m);
  ChunkScan<CpuDevice>::implement(m);
  ChunkStages<CpuDevice>::implement(m);
  StateUpdate<CpuDevice>::implement(m);
  ScanUpdate<SelectiveScanUpdate, CpuDevice>::implement(m);
  ScanUpdate<ChunkScanUpdate, CpuDevice>::implement(m);
  CausalConv1d<CpuDevice>::implement(m);
  RmsNorm<CpuDevice>::implement(m);
  LinearScan<CpuDevice>::implement(m);
  S5<CpuDevice>::implement(m);
  Gamma<CpuDevice>::implement(m);
}

STABLE_TORCH_LIBRARY_IMPL(ssm_cuda, CompositeExplicitAutograd, m) {
  m.impl("_cpu_isa", TORCH_BOX(&cpu_isa));
  m.impl("_set_cpu_isa", TORCH_BOX(&set_cpu_isa));
  m.impl("_selective_scan_cuda_plan", TORCH_BOX(&selective_scan_cuda_plan));
  m.impl("_chunk_scan_cuda_plan", TORCH_BOX(&chunk_scan_cuda_plan));
}

}  // namespace ssm::ops
