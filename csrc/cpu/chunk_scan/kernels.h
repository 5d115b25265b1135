// What the launcher hands to the kernels of each instruction set.
#pragma once

#include "cpu/chunk_scan/launch.h"
#include "cpu/common/isa.h"
#include "params/workspace.h"

namespace ssm::cpu::chunk_scan {

inline constexpr int kWidestLanes = 16;

// The memory of one thread. A row of P values is padded to whole vectors.
struct Scratch {
  float *B, *C;          // (N, kChunkSteps)
  float *x, *y, *spare;  // (kChunkSteps, P)
  float* states;         // (task's heads, N, P)

  // For the backward pass alone.
  float *grad_B, *grad_C;         // (N, kChunkSteps)
  float* dy;                      // (kChunkSteps, P)
  float *x_by_step, *dy_by_step;  // (P, kChunkSteps)
  float* first_state;             // (N, P): of a sequence
  float* checkpoints;             // (chunks, task's heads, N, P): the state at the start of each

  Scratch(const Shape& s, const Plan& plan, int64_t kept_chunks, Workspace& workspace) {
    const int64_t padded = ceil_div(s.head_dim, kWidestLanes) * kWidestLanes;
    const int64_t state_floats = plan.task_heads * s.states * padded;
    for (float** m : {&B, &C, &grad_B, &grad_C}) *m = workspace.take<float>(s.states * kChunkSteps);
    for (float** m : {&x, &y, &spare, &dy, &x_by_step, &dy_by_step}) {
      *m = workspace.take<float>(kChunkSteps * padded);
    }
    first_state = workspace.take<float>(s.states * padded);
    states = workspace.take<float>(state_floats);
    checkpoints = workspace.take<float>(kept_chunks * state_floats);
  }
};

struct Buffers {
  int64_t kept_chunks;
  int64_t thread_bytes;
  char* threads;

  // What each task leaves for the sums over tasks. Null in the forward pass or if not wanted.
  float* projection_sums = nullptr;  // (tasks, chunks, 2, N, kChunkSteps)
  float* parameter_sums = nullptr;   // (batch, spans, H, 2 + P): dA, the bias and dD

  Buffers(const Shape& s, const Plan& plan, int64_t kept_chunks, Workspace& workspace)
      : kept_chunks(kept_chunks) {
    Workspace one_thread;
    Scratch{s, plan, kept_chunks, one_thread};
    thread_bytes = one_thread.bytes();
    threads = workspace.take<char>(plan.threads * thread_bytes);
  }

  Scratch scratch(const Shape& s, const Plan& plan, int thread) const;
};

template <typename Params>
using Kernel = void(const Params&, const Plan&, const Buffers&);

}  // namespace ssm::cpu::chunk_scan

SSM_DECLARE_FOR_EACH_ISA(chunk_scan::Kernel<chunk_scan::ForwardParams> chunk_scan_forward;)
SSM_DECLARE_FOR_EACH_ISA(chunk_scan::Kernel<chunk_scan::BackwardParams> chunk_scan_backward;)
SSM_DECLARE_FOR_EACH_ISA(chunk_scan::Kernel<chunk_scan::StatesParams> chunk_states_forward;)
SSM_DECLARE_FOR_EACH_ISA(
    chunk_scan::Kernel<chunk_scan::StatesBackwardParams> chunk_states_backward;)
SSM_DECLARE_FOR_EACH_ISA(chunk_scan::Kernel<chunk_scan::ReadoutParams> chunk_readout_forward;)
SSM_DECLARE_FOR_EACH_ISA(
    chunk_scan::Kernel<chunk_scan::ReadoutBackwardParams> chunk_readout_backward;)
