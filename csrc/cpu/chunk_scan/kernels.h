// What the launcher hands to the kernels of each instruction set.
#pragma once

#include "cpu/chunk_scan/plan.h"
#include "cpu/common/isa.h"
#include "params/workspace.h"

namespace ssm::cpu::chunk_scan {

// The memory of one thread. A row of P values is padded to whole vectors.
struct Scratch {
  float *B, *C;              // (N, kChunkSteps)
  float *x, *y, *temporary;  // (kChunkSteps, P)
  float* states;             // (task's heads, N, P)

  // Only the backward pass uses the rest.
  float *grad_B, *grad_C;               // (N, kChunkSteps)
  float* dy;                            // (kChunkSteps, P)
  float *x_transposed, *dy_transposed;  // (P, kChunkSteps)
  float* initial_state;                 // (N, P): the state before a sequence
  float* checkpoints;                   // (chunks, task's heads, N, P): the state before each chunk

  Scratch(const Shape& s, const Plan& plan, int64_t checkpoint_count, Workspace& workspace) {
    const int64_t padded = round_up_to_vectors(s.head_dim);
    const int64_t state_floats = plan.task_heads * s.states * padded;
    for (float** m : {&B, &C, &grad_B, &grad_C}) *m = workspace.take<float>(s.states * kChunkSteps);
    for (float** m : {&x, &y, &temporary, &dy, &x_transposed, &dy_transposed}) {
      *m = workspace.take<float>(kChunkSteps * padded);
    }
    initial_state = workspace.take<float>(s.states * padded);
    states = workspace.take<float>(state_floats);
    checkpoints = workspace.take<float>(checkpoint_count * state_floats);
  }
};

// It holds the same cuts of a workspace for each thread.
class ThreadMemory {
 public:
  ThreadMemory() = default;

  template <typename Cut>
  ThreadMemory(int threads, Workspace& workspace, Cut cut)
      : bytes_(Workspace::measure(cut)), first_(workspace.take<char>(threads * bytes_)) {}

  Workspace of(int thread) const { return Workspace(first_ + thread * bytes_); }

 private:
  int64_t bytes_ = 0;
  char* first_ = nullptr;
};

class Buffers {
 public:
  // The tasks leave partial sums here. These are null in the forward pass, or if nobody needs them.
  float* grad_BC_partials = nullptr;  // (tasks, chunks, 2, N, kChunkSteps)
  // (batch, sum blocks, H, partial_floats): the gradients of A, dt_bias, D and any more parameters
  float* parameter_partials = nullptr;
  int64_t partial_floats = 0;

  Buffers(const ForwardParams& p, const Plan& plan, Workspace& workspace) {
    take_scratch(p.shape, plan, workspace);
  }

  Buffers(const BackwardParams& p, const Plan& plan, Workspace& workspace,
          int64_t more_parameters = 0) {
    const Shape& s = p.shape;
    // chunk_readout has no dt and passes no state on. It keeps only the states that it is reading.
    const int64_t steps = p.in.dt.present() ? std::min(plan.split_steps, s.length) : 1;
    checkpoint_count_ = ceil_div(steps, plan.chunking.chunk_steps);
    take_scratch(s, plan, workspace);
    if (p.grad.B.present() || p.grad.C.present()) {
      const int64_t chunks = plan.tasks * plan.chunking.chunks;
      grad_BC_partials = workspace.take<float>(chunks * 2 * s.states * kChunkSteps);
    }
    partial_floats = 2 + s.head_dim + more_parameters;
    parameter_partials =
        workspace.take<float>(s.batch * plan.chunking.sum_blocks * s.heads * partial_floats);
  }

  Scratch scratch(const Shape& s, const Plan& plan, int thread) const {
    Workspace workspace = memory_.of(thread);
    return Scratch(s, plan, checkpoint_count_, workspace);
  }

 private:
  void take_scratch(const Shape& s, const Plan& plan, Workspace& workspace) {
    memory_ = {plan.threads, workspace,
               [&](Workspace& w) { Scratch(s, plan, checkpoint_count_, w); }};
  }

  int64_t checkpoint_count_ = 0;
  ThreadMemory memory_;
};

template <typename Params>
using Kernel = void(const Params&, const Plan&, const Buffers&);

}  // namespace ssm::cpu::chunk_scan

SSM_DECLARE_FOR_EACH_ISA(chunk_scan::Kernel<chunk_scan::ForwardParams> chunk_scan_kernel;)
SSM_DECLARE_FOR_EACH_ISA(chunk_scan::Kernel<ChunkScanUpdate> chunk_scan_kernel;)
SSM_DECLARE_FOR_EACH_ISA(chunk_scan::Kernel<chunk_scan::BackwardParams> chunk_scan_kernel;)
SSM_DECLARE_FOR_EACH_ISA(chunk_scan::Kernel<chunk_scan::StatesParams> chunk_scan_kernel;)
SSM_DECLARE_FOR_EACH_ISA(chunk_scan::Kernel<chunk_scan::StatesBackwardParams> chunk_scan_kernel;)
SSM_DECLARE_FOR_EACH_ISA(chunk_scan::Kernel<chunk_scan::ReadoutParams> chunk_scan_kernel;)
SSM_DECLARE_FOR_EACH_ISA(chunk_scan::Kernel<chunk_scan::ReadoutBackwardParams> chunk_scan_kernel;)
