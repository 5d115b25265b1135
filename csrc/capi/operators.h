// Each function's arguments, named for its operator's `read` and handed to a runner.
#pragma once

#include "capi/call.h"
#include "params/causal_conv1d.h"
#include "params/chunk_stages.h"
#include "params/deferred_update.h"
#include "params/mamba2_step.h"
#include "params/mamba3.h"
#include "params/rms_norm.h"
#include "params/s5.h"
#include "params/scan_update.h"
#include "params/state_update.h"

namespace ssm::capi::operators {

template <typename Args>
void add_sources(Call& call, const Args& a) {
  call.add_optional({{"state_indices", a.state_indices}});
  if (a.pad_index) call.add_integer("pad_index", *a.pad_index);
}

template <typename Args>
void add_slots(Call& call, const Args& a) {
  add_sources(call, a);
  call.add_optional({{"dst_indices", a.dst_indices},
                     {"cu_seqlens", a.cu_seqlens},
                     {"has_initial_state", a.has_initial_state},
                     {"checkpoint_offsets", a.checkpoint_offsets},
                     {"checkpoint_indices", a.checkpoint_indices},
                     {"num_accepted", a.num_accepted}});
}

// Every recurrence of Mamba has these arguments.
template <typename Args>
void add_basics(Call& call, const Args& a) {
  call.add_required({{"state", a.state}, {"x", a.x}, {"dt", a.dt}, {"A", a.A}, {"y", a.y}});
  call.add_optional({{"D", a.D}, {"z", a.z}, {"dt_bias", a.dt_bias}});
  call.add_integer("dt_softplus", a.dt_softplus);
}

// These are all of a recurrence's arguments but B and C.
template <typename Args>
void add_step(Call& call, const Args& a) {
  add_basics(call, a);
  if (a.dt_limit) call.add_numbers("dt_limit", {a.dt_limit[0], a.dt_limit[1]});
}

template <typename Args>
void add_recurrence(Call& call, const Args& a) {
  add_step(call, a);
  call.add_required({{"B", a.B}, {"C", a.C}});
}

inline void add_prefill(Call& call, const ssm_cuda_scan_args& a) {
  if (a.num_accepted) call.fail("num_accepted must be NULL");
  add_recurrence(call, a);
  add_slots(call, a);
}

template <typename Args>
void add_ring(Call& call, const Args& a) {
  call.add_required({{"ring_x", a.ring_x}, {"ring_B", a.ring_B}, {"ring_dt", a.ring_dt}});
  add_sources(call, a);
}

// Each of these returns the params for a runner.

inline state_update::Params state_update(Call& call, const ssm_cuda_scan_args& a) {
  if (a.has_initial_state || a.checkpoint_offsets || a.checkpoint_indices) {
    call.fail("has_initial_state, checkpoint_offsets and checkpoint_indices must be NULL");
  }
  add_recurrence(call, a);
  add_slots(call, a);
  state_update::Params params = state_update::read(call);
  params.y = call.output("y", "x");
  return in_widest_form(params);
}

inline SelectiveScanUpdate selective_scan_update(Call& call, const ssm_cuda_scan_args& a) {
  add_prefill(call, a);
  SelectiveScanUpdate update = read_selective_scan_update(call);
  update.scan.y = call.output("y", "x");
  return update;
}

inline ChunkScanUpdate chunk_scan_update(Call& call, const ssm_cuda_scan_args& a) {
  add_prefill(call, a);
  ChunkScanUpdate update = read_chunk_scan_update(call);
  update.scan.y = call.output("y", "x");
  return update;
}

inline causal_conv1d::UpdateParams causal_conv1d_update(Call& call, const ssm_cuda_conv_args& a) {
  call.add_required({{"state", a.state}, {"x", a.x}, {"weight", a.weight}, {"y", a.y}});
  call.add_optional({{"bias", a.bias}});
  call.add_integer("activation", a.activation);
  add_slots(call, a);
  causal_conv1d::UpdateParams params = causal_conv1d::read_update(call);
  params.y = call.output("y", "x");
  return with_steps(params);
}

inline deferred_update::Params deferred_update(Call& call, const ssm_cuda_deferred_args& a) {
  add_recurrence(call, a);
  add_ring(call, a);
  call.add_optional({{"positions", a.positions},
                     {"flush", a.flush},
                     {"ring_start", a.ring_start},
                     {"ring_count", a.ring_count},
                     {"cu_seqlens", a.cu_seqlens}});
  if (a.max_tokens) call.add_integer("max_tokens", a.max_tokens);
  deferred_update::Params params = deferred_update::read(call);
  params.y = deferred_update::with_batch_and_tokens(call.output("y", "x"), 4, params.rows);
  return params;
}

inline deferred_update::Params fold_ring(Call& call, const ssm_cuda_fold_args& a) {
  call.add_required({{"state", a.state}, {"A", a.A}, {"count", a.count}});
  call.add_optional({{"start", a.start}, {"dst_indices", a.dst_indices}});
  add_ring(call, a);
  return deferred_update::read_fold(call);
}

inline mamba2_step::Params mamba2_step(Call& call, const ssm_cuda_mamba2_step_args& a) {
  add_step(call, a);
  add_sources(call, a);
  call.add_required({{"conv_state", a.conv_state}, {"conv_weight", a.conv_weight}});
  call.add_optional(
      {{"conv_bias", a.conv_bias}, {"norm_weight", a.norm_weight}, {"dst_indices", a.dst_indices}});
  call.add_numbers("eps", {a.eps});
  call.add_integer("norm_before_gate", a.norm_before_gate);
  mamba2_step::Params params = mamba2_step::read(call);
  const Operand x = call.floating("x"), y = call.floating("y").has_type_of(x);
  const int64_t batch = params.shape.batch, tokens = params.shape.tokens;
  params.y = x.rank() == 3 ? y.has_shape("(batch, tokens, H * P)", {batch, tokens, params.dim()})
                           : unsqueeze(y.has_shape("(batch, H * P)", {batch, params.dim()}), 1);
  y.is_exclusive();
  return params;
}

inline mamba3::UpdateParams mamba3_update(Call& call, const ssm_cuda_mamba3_args& a) {
  add_basics(call, a);
  add_sources(call, a);
  call.add_required(
      {{"phase_state", a.phase_state}, {"B_state", a.B_state}, {"x_state", a.x_state}});
  call.add_required({{"B", a.B}, {"C", a.C}, {"trap", a.trap}, {"rate", a.rate}});
  call.add_optional({{"B_bias", a.B_bias},
                     {"C_bias", a.C_bias},
                     {"x_weight", a.x_weight},
                     {"z_weight", a.z_weight},
                     {"y_weight", a.y_weight},
                     {"dst_indices", a.dst_indices},
                     {"cu_seqlens", a.cu_seqlens},
                     {"has_initial_state", a.has_initial_state}});
  call.add_integer("A_form", a.A_form);
  call.add_numbers("A_floor", {a.A_floor});
  call.add_integer("pairing", a.pairing);
  mamba3::UpdateParams update = mamba3::read_update(call);
  update.scan.y = mamba3::read_result(call, update.scan.shape, "y");
  call.floating("y").is_exclusive();
  return update;
}

inline s5::UpdateParams s5_update(Call& call, const ssm_cuda_s5_args& a) {
  call.add_required({{"state", a.state},
                     {"x", a.x},
                     {"dt", a.dt},
                     {"A", a.A},
                     {"B", a.B},
                     {"C", a.C},
                     {"y", a.y}});
  call.add_optional({{"D", a.D}, {"deltaA", a.deltaA}});
  call.add_integer("discretization", a.discretization);
  call.add_integer("conj_sym", a.conj_sym);
  s5::UpdateParams params = s5::read_update(call);
  params.y = call.output("y", "x");
  return params;
}

inline chunk_scan::ReadoutParams chunk_readout(Call& call, const ssm_cuda_readout_args& a) {
  call.add_required(
      {{"x", a.x}, {"states", a.states}, {"C", a.C}, {"dA_cumsum", a.dA_cumsum}, {"y", a.y}});
  call.add_optional({{"D", a.D}});
  chunk_scan::ReadoutParams params = chunk_scan::read_readout(call);
  params.y = call.output("y", "x");
  return params;
}

inline rms_norm::ForwardParams rms_norm(Call& call, const ssm_cuda_norm_args& a) {
  if (a.sum && !a.residual) call.fail("sum must be NULL without a residual");
  call.add_required({{"x", a.x}, {"y", a.y}});
  call.add_optional({{"weight", a.weight}, {"bias", a.bias}, {"z", a.z}});
  if (a.residual) call.add_required({{"residual", a.residual}, {"sum", a.sum}});
  call.add_numbers("eps", {a.eps});
  call.add_integer("norm_before_gate", a.norm_before_gate);
  if (a.group_size) call.add_integer("group_size", a.group_size);
  const Operand x = call.floating("x");
  if (x.rank() < 1 || x.rank() > 3) x.fail_shape("have one to three axes");
  rms_norm::ForwardParams params = rms_norm::read(call);
  params.y = call.output("y", "x");
  params.sum = call.output("sum", "residual");
  return in_groups(params);
}

}  // namespace ssm::capi::operators
