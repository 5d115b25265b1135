// Mamba-3 as the chunk scan's plans and tasks see it.
#pragma once

#include "cpu/chunk_scan/plan.h"
#include "cpu/common/isa.h"
#include "params/mamba3.h"

namespace ssm::cpu::mamba3 {

using chunk_scan::Cut;
using chunk_scan::kMaxTaskHeads;
using chunk_scan::Plan;
using ssm::mamba3::BackwardParams;
using ssm::mamba3::ForwardParams;
using ssm::mamba3::Inputs;
using ssm::mamba3::Shape;
using ssm::mamba3::States;
using ssm::mamba3::Tensors;
using ssm::mamba3::UpdateParams;

// These leave out what the chunk scan has no name for, or has with other axes.
inline chunk_scan::Shape shared_part(const Shape& s) {
  return {s.batch, s.length, s.heads, s.head_dim, s.groups, s.states, s.state_rows};
}

inline ScanInputs shared_part(const Inputs& in) {
  ScanInputs shared{};
  shared.D = in.D;
  shared.sequences = in.sequences;
  return shared;
}

inline chunk_scan::ForwardParams shared_part(const ForwardParams& p) {
  return {.shape = shared_part(p.shape), .in = shared_part(p.in), .y = {}, .final_state = {}};
}

// Of dt, B and C the shared code asks only whether they are present.
inline chunk_scan::BackwardParams shared_part(const BackwardParams& p) {
  chunk_scan::BackwardParams shared{};
  shared.shape = shared_part(p.shape);
  shared.in = shared_part(p.in);
  shared.in.dt = p.in.dt;
  shared.grad.B = p.grad.B;
  shared.grad.C = p.grad.C;
  shared.grad.D = p.grad.D;
  shared.grad.dt_bias = p.grad.dt_bias;
  return shared;
}

inline Plan plan(const ForwardParams& p, int threads) {
  return divide(shared_part(p.shape), threads, kMaxTaskHeads, Cut::kChannels, p.shape.ranks);
}

// A split of time never learns the final states, which the phases' gradients need if a gradient
// comes in through those.
inline Plan plan(const BackwardParams& p, int threads) {
  const chunk_scan::Shape shape = shared_part(p.shape);
  const States& final = p.grad_final;
  const bool from_end = final.phase.present() || final.S.present() || final.B.present();
  return divide(shape, threads, chunk_scan::max_backward_heads(shape, p.shape.ranks),
                from_end ? Cut::kNowhere : Cut::kTime, p.shape.ranks);
}

inline bool is_step(const UpdateParams& update) {
  return update.scan.shape.length == 1 && !update.scan.in.sequences.cu_seqlens.present();
}

// A head stays whole, since all its channels read the phases and the last B that it replaces. Of a
// step's plan only the threads count.
inline Plan plan(const UpdateParams& update, int threads) {
  const Shape& s = update.scan.shape;
  if (!is_step(update))
    return divide(shared_part(s), threads, kMaxTaskHeads, Cut::kNowhere, s.ranks);
  Plan plan{};
  plan.threads = useful_threads(s.ranks * s.batch * s.heads * s.head_dim * s.states, threads);
  return plan;
}

}  // namespace ssm::cpu::mamba3
