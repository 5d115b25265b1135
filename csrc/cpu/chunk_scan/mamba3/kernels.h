// What the launcher hands to Mamba-3's kernels of each instruction set.
#pragma once

#include "cpu/chunk_scan/kernels.h"
#include "cpu/chunk_scan/mamba3/plan.h"

namespace ssm::cpu::mamba3 {

using chunk_scan::kChunkSteps;
using chunk_scan::ThreadMemory;

// These are the sizes P, N and K, padded to whole vectors.
struct Padded {
  int64_t P, N, K;

  explicit Padded(const Shape& s)
      : P(round_up_to_vectors(s.head_dim)),
        N(round_up_to_vectors(s.states)),
        K(round_up_to_vectors(s.pairs)) {}
};

// A head's biases and weights lie side by side as rows of floats, and so do their gradients.
struct ParameterLayout {
  int64_t B_bias, C_bias, x_weight, z_weight, y_weight, floats;

  explicit ParameterLayout(const Shape& s) {
    const Padded padded(s);
    const int64_t bias = s.ranks * padded.N, weight = s.ranks * padded.P;
    B_bias = 0, C_bias = bias, x_weight = 2 * bias;
    z_weight = x_weight + weight, y_weight = z_weight + weight, floats = y_weight + weight;
  }
};

// The memory of one thread in a scan, besides the chunk scan's.
struct Scratch {
  float *group_B, *group_C;  // (N, kChunkSteps): before the biases and the turn
  float* by_row;             // (kChunkSteps, N or K)
  float *speeds, *slopes;    // (kChunkSteps, K): tanh(rate) and its derivative
  float *cos, *sin;          // (K, kChunkSteps)
  float *x, *z, *by_token;   // (kChunkSteps, P)
  float *first_x, *first_v;  // (P,) and (R, P): from the token before a sequence
  float* first_k;            // (R, N)
  float* parameters;         // (task's heads, ParameterLayout)
  double* passing_phases;    // (K,)
  double* phases;            // (chunks or 1, task's heads, K): the phases before each chunk

  float* leaving_state;  // (N, P)

  // Only the backward pass uses the rest.
  float *grad_B, *grad_C;  // (N, kChunkSteps): summed over the task's heads
  float* crosses;          // (K, kChunkSteps)
  float* from_end;         // (task's heads, K): what the final states give each phase's gradient

  Scratch(const Shape& s, const Plan& plan, int64_t phase_chunks, Workspace& w) {
    const auto [P, N, K] = Padded(s);
    for (float** m : {&group_B, &group_C, &by_row, &grad_B, &grad_C})
      *m = w.take<float>(N * kChunkSteps);
    for (float** m : {&speeds, &slopes, &cos, &sin, &crosses}) *m = w.take<float>(K * kChunkSteps);
    for (float** m : {&x, &z, &by_token}) *m = w.take<float>(kChunkSteps * P);
    first_x = w.take<float>(P);
    first_v = w.take<float>(s.ranks * P);
    first_k = w.take<float>(s.ranks * N);
    parameters = w.take<float>(plan.task_heads * ParameterLayout(s).floats);
    passing_phases = w.take<double>(K);
    phases = w.take<double>(phase_chunks * plan.task_heads * K);
    leaving_state = w.take<float>(s.states * P);
    from_end = w.take<float>(plan.task_heads * K);
  }
};

// The memory of one thread in a step.
struct StepScratch {
  float* keys;       // (3, R, N): the earlier token's k, this one's, and q
  float* states;     // (a vector's channels, N)
  float *cos, *sin;  // (K,)

  StepScratch(const Shape& s, Workspace& w) {
    const Padded padded(s);
    keys = w.take<float>(3 * s.ranks * padded.N);
    states = w.take<float>(kMaxLanes * padded.N);
    for (float** m : {&cos, &sin}) *m = w.take<float>(padded.K);
  }
};

class StepBuffers {
 public:
  StepBuffers(const Shape& s, int threads, Workspace& workspace)
      : memory_(threads, workspace, [&](Workspace& w) { StepScratch(s, w); }) {}

  StepScratch scratch(const Shape& s, int thread) const {
    Workspace workspace = memory_.of(thread);
    return StepScratch(s, workspace);
  }

 private:
  ThreadMemory memory_;
};

// The tasks of a backward pass leave a gradient of each of these for every token and head.
enum TokenTerm { kOfNow, kOfLate, kOfLogDecay, kOfDtByPhase, kTokenTerms };

class Buffers {
 public:
  const chunk_scan::Buffers shared;

  // These are null in the forward pass, or if nobody needs them.
  float* token_terms = nullptr;    // (batch, H, kTokenTerms, length)
  float* rate_partials = nullptr;  // (tasks, length, K): only if the heads share the rate

  Buffers(const ForwardParams& p, const Plan& plan, Workspace& workspace)
      : shared(shared_part(p), plan, workspace), memory_(take_scratch(p.shape, plan, workspace)) {}

  Buffers(const BackwardParams& p, const Plan& plan, Workspace& workspace)
      : shared(shared_part(p), plan, workspace, ParameterLayout(p.shape).floats),
        phase_chunks_(plan.chunking.chunks),
        memory_(take_scratch(p.shape, plan, workspace)) {
    const Shape& s = p.shape;
    const Tensors& grad = p.grad;
    if (grad.dt.present() || grad.A.present() || grad.trap.present() || grad.dt_bias.present())
      token_terms = workspace.take<float>(s.batch * s.heads * kTokenTerms * s.length);
    if (grad.rate.present() && grad.rate.size[2] != s.heads)
      rate_partials = workspace.take<float>(plan.tasks * s.length * Padded(s).K);
  }

  Scratch scratch(const Shape& s, const Plan& plan, int thread) const {
    Workspace workspace = memory_.of(thread);
    return Scratch(s, plan, phase_chunks_, workspace);
  }

  float* token_terms_of(const Shape& s, int64_t batch, int64_t head, TokenTerm term) const {
    return token_terms + ((batch * s.heads + head) * kTokenTerms + term) * s.length;
  }

 private:
  ThreadMemory take_scratch(const Shape& s, const Plan& plan, Workspace& workspace) const {
    return {plan.threads, workspace, [&](Workspace& w) { Scratch(s, plan, phase_chunks_, w); }};
  }

  int64_t phase_chunks_ = 1;
  ThreadMemory memory_;
};

template <typename Params>
using Kernel = void(const Params&, const Plan&, const Buffers&);

}  // namespace ssm::cpu::mamba3

SSM_DECLARE_FOR_EACH_ISA(mamba3::Kernel<mamba3::ForwardParams> mamba3_kernel;)
SSM_DECLARE_FOR_EACH_ISA(mamba3::Kernel<mamba3::BackwardParams> mamba3_kernel;)
SSM_DECLARE_FOR_EACH_ISA(void mamba3_prefill_kernel(const mamba3::UpdateParams&,
                                                    const mamba3::Plan&, const mamba3::Buffers&,
                                                    const mamba3::StepBuffers&);)
SSM_DECLARE_FOR_EACH_ISA(void mamba3_step_kernel(const mamba3::UpdateParams&, int threads,
                                                 const mamba3::StepBuffers&);)
