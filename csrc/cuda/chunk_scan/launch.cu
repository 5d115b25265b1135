// States each operator as a Problem, and adds what it does before or after that problem's pass.
#include <array>
#include <utility>

#include "cuda/chunk_scan/carry.cuh"
#include "cuda/chunk_scan/launch.h"
#include "cuda/chunk_scan/passes.cuh"
#include "cuda/chunk_scan/planner.h"

namespace ssm::cuda::chunk_scan {
namespace {

using namespace ssm::chunk_scan;

template <typename Params>
Problem inputs_of(const Params& params) {
  Problem p;
  p.shape = params.shape;
  p.in = params.in;
  return p;
}

Problem problem_of(const ForwardParams& params) {
  Problem p = inputs_of(params);
  p.in.initial_state = with_rows(params.in.initial_state, params.in.sequences);
  p.y = params.y;
  p.final_state = with_rows(params.final_state, params.in.sequences);
  return p;
}

Problem problem_of(const ChunkScanUpdate& update) {
  Problem p = problem_of(update.scan);
  p.pool = update.pool;
  p.mapping = update.mapping;
  p.stages_states = !tiles::is_tileable(update.pool);
  return p;
}

Problem problem_of(const BackwardParams& params) {
  Problem p = inputs_of(params);
  // The initial state's own gradient does not depend on it.
  p.in.initial_state = params.grad.any_but_initial_state()
                           ? with_rows(params.in.initial_state, params.in.sequences)
                           : TensorView{};
  p.grad_y = params.grad_y;
  p.grad_final_state = with_rows(params.grad_final_state, params.in.sequences);
  p.grad = params.grad;
  p.grad.initial_state = with_rows(params.grad.initial_state, params.in.sequences);
  return p;
}

// Each of the caller's chunks starts from zero. ChunkCarry joins their states afterwards.
Problem problem_of(const StatesParams& params) {
  Problem p = inputs_of(params);
  p.period = params.chunks.size;
  p.in.initial_state = {};
  p.final_state = params.chunks.states;
  return p;
}

// Each of the caller's chunks starts from its true state. Before that, ChunkCarry finds the
// gradients of the states that leave them, for which grad_final_state only gives the shape here.
Problem problem_of(const StatesBackwardParams& params) {
  Problem p = inputs_of(params);
  p.period = params.chunks.size;
  p.in.initial_state = params.chunks.states;
  p.grad_final_state = params.chunks.states;
  p.grad_dA_cumsum = params.grad_chunks.dA_cumsum;
  p.grad = params.grad;
  p.grad.initial_state = {};
  return p;
}

template <typename Params>
Problem readout_problem(const Params& params) {
  Problem p = inputs_of(params);
  p.period = params.chunks.size;
  p.dA_cumsum = params.chunks.dA_cumsum;
  p.in.initial_state = params.chunks.states;
  if (!params.in.D.present()) p.in.x = {};
  return p;
}

Problem problem_of(const ReadoutParams& params) {
  Problem p = readout_problem(params);
  p.y = params.y;
  return p;
}

Problem problem_of(const ReadoutBackwardParams& params) {
  Problem p = readout_problem(params);
  p.grad_y = params.grad_y;
  p.grad_dA_cumsum = params.grad_chunks.dA_cumsum;
  p.grad = params.grad;
  p.grad.initial_state = params.grad_chunks.states;
  return p;
}

// Returns a forward pass's tensors that have an axis of time.
template <typename AnyProblem>
auto with_time(AnyProblem& p) {
  return std::array{&p.in.x, &p.in.dt, &p.in.B, &p.in.C, &p.in.z, &p.y};
}

// A plain scan's rows can be joined if each follows the one before in memory.
bool may_join_rows(const Problem& p) {
  const Shape& s = p.shape;
  if (s.batch < 2 || s.length == 0 || tiles_per_group(s) == 0 || s.batch * s.length > kMaxAxis ||
      p.in.sequences.packed() || !p.y.present()) {
    return false;
  }
  for (const TensorView* view : with_time(p)) {
    if (view->present() && view->stride[0] != s.length * view->stride[1]) return false;
  }
  return true;
}

// Makes the batch's rows the sequences of one row, if the plan asks for that.
Problem as_planned(Problem p, const Plan& plan) {
  if (!plan.forward.joins_rows) return p;
  p.period = p.shape.length;
  p.shape.length *= std::exchange(p.shape.batch, 1);
  for (TensorView* view : with_time(p)) {
    if (view->present()) view->size[1] *= std::exchange(view->size[0], 1);
  }
  for (TensorView* states : {&p.in.initial_state, &p.final_state}) {
    if (states->present()) *states = transpose(*states, 0, 1);
  }
  return p;
}

template <typename Params>
inline constexpr bool kIsBackward = std::is_base_of_v<BackwardParams, Params>;

// An operator's buffers and launches. Its constructor only takes buffers from the workspace.
template <typename Params>
class Operation {
 public:
  Operation(const Params& params, const Plan& plan, Workspace& workspace)
      : problem_(as_planned(problem_of(params), plan)), pass_(problem_, plan, workspace) {}

  void run(StreamHandle stream) const { pass_.run(stream); }

 private:
  Problem problem_;
  std::conditional_t<kIsBackward<Params>, BackwardPass, ForwardPass> pass_;
};

// Passes the state, or its gradient, between the caller's chunks of chunk_states.
class ChunkCarry {
 public:
  template <typename Params>
  ChunkCarry(const Params& params, const TensorView& first, const TensorView& last,
             Workspace& workspace)
      : shape_(params.shape),
        in_(params.in),
        chunk_size_(params.chunks.size),
        first_(unsqueeze(first, 1), DType::kFloat32, workspace),
        last_(unsqueeze(last, 1), DType::kFloat32, workspace),
        decays_(workspace.take<float>(shape_.batch * params.chunks.count(shape_.length) *
                                      shape_.heads)) {}

  void run(const TensorView& entering, const TensorView& terms, const TensorView& dA_cumsum,
           bool reverse, StreamHandle stream) const {
    sum_decays(dA_cumsum, decays_, shape_, in_, chunk_size_, stream);
    copy_in({&first_}, stream);
    Carry carry;
    carry.entering = entering;
    carry.terms = terms;
    carry.decays = decays_;
    carry.first = first_.view();
    carry.last = last_.view();
    carry.reverse = reverse;
    carry_states(carry, stream);
    copy_out({&last_}, stream);
  }

 private:
  const Shape& shape_;
  const Inputs& in_;
  int64_t chunk_size_;
  Staged first_, last_;
  float* decays_;
};

// Returns the problem with one member replaced.
template <typename Member>
Problem with(Problem problem, Member Problem::* member, const Member& value) {
  problem.*member = value;
  return problem;
}

template <>
class Operation<StatesParams> {
 public:
  Operation(const StatesParams& params, const Plan& plan, Workspace& workspace)
      : dA_cumsum_(params.chunks.dA_cumsum),
        states_(params.chunks.states, DType::kFloat32, workspace),
        problem_(with(problem_of(params), &Problem::final_state, states_.view())),
        pass_(problem_, plan, workspace),
        carry_(params, params.in.initial_state, params.final_state, workspace) {}

  void run(StreamHandle stream) const {
    pass_.run(stream);
    carry_.run(states_.view(), states_.view(), dA_cumsum_, /*reverse=*/false, stream);
    copy_out({&states_}, stream);
  }

 private:
  TensorView dA_cumsum_;
  Staged states_;
  Problem problem_;
  ForwardPass pass_;
  ChunkCarry carry_;
};

template <>
class Operation<StatesBackwardParams> {
 public:
  Operation(const StatesBackwardParams& params, const Plan& plan, Workspace& workspace)
      : grad_states_(params.grad_chunks.states, DType::kFloat32, workspace),
        problem_(with(problem_of(params), &Problem::grad_final_state,
                      take_padded(params.chunks.states, DType::kFloat32, workspace))),
        pass_(problem_, plan, workspace),
        carry_(params, params.grad_final_state, params.grad.initial_state, workspace) {}

  void run(StreamHandle stream) const {
    copy_in({&grad_states_}, stream);
    carry_.run(problem_.grad_final_state, grad_states_.view(), {}, /*reverse=*/true, stream);
    pass_.run(stream);
  }

 private:
  Staged grad_states_;
  Problem problem_;
  BackwardPass pass_;
  ChunkCarry carry_;
};

// Returns the 16-bit type that all the activations have, or else float32.
DType operand_type(const Problem& p, DType of_x) {
  for (const TensorView* view : {&p.in.B, &p.in.C, &p.in.z, &p.grad_y}) {
    if (view->present() && view->dtype != of_x) return DType::kFloat32;
  }
  return of_x;
}

// TMA starts a row only on 16 bytes. With time contiguous, chunks therefore cannot start wherever
// packed sequences do, or after a pool's checkpoint.
bool prefers_time_major(const Problem& p) {
  const TensorView& x = p.in.x;
  return x.present() && p.shape.states > 0 && !p.readout() && p.period >= p.shape.length &&
         !p.in.sequences.packed() && !p.keeps_checkpoints() && !p.has_narrow_states() &&
         !tiles::is_tileable(x) && tiles::is_tileable(tiles::as_stored(x, true));
}

// The readout's problem may lack x.
template <typename Params>
const Inputs& inputs_as_given(const Params& params) {
  return params.in;
}
const Inputs& inputs_as_given(const ChunkScanUpdate& update) { return update.scan.in; }

int64_t rows_of(const TensorView& states) { return states.present() ? states.size[1] : 0; }

}  // namespace

template <typename Params, typename>
Plan plan(const Params& params, const Device& device, const Overrides& overrides) {
  const Problem p = problem_of(params);
  Workload work;
  work.shape = p.shape;
  work.type = operand_type(p, inputs_as_given(params).x.dtype);
  work.chunks = expected_chunks(p);
  work.edge_rows = rows_of(p.in.initial_state) + rows_of(p.grad_final_state);
  work.gated = p.in.z.present();
  work.updates_state = !p.readout();
  work.prefers_time_major = prefers_time_major(p);
  if (p.pool.present() && p.in.sequences.packed()) work.sequences = p.shape.state_rows;
  work.may_join_rows =
      std::is_same_v<Params, ForwardParams> && !work.prefers_time_major && may_join_rows(p);
  work.narrow_states = p.has_narrow_states();
  work.keeps_checkpoints = p.keeps_checkpoints();
  work.batch_invariant = overrides.batch_invariant && !kIsBackward<Params>;
  Planner planner(work, device, overrides);
  return kIsBackward<Params> ? planner.backward() : planner.forward();
}

template <typename Params>
int64_t workspace_bytes(const Params& params, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { Operation<Params>{params, plan, w}; });
}

template <typename Params>
void run(const Params& params, const Plan& plan, void* memory, StreamHandle stream) {
  Workspace workspace(memory);
  Operation<Params>(params, plan, workspace).run(stream);
}

#define SSM_INSTANTIATE(Params)                                       \
  template Plan plan(const Params&, const Device&, const Overrides&); \
  template int64_t workspace_bytes(const Params&, const Plan&);       \
  template void run(const Params&, const Plan&, void*, StreamHandle)

SSM_INSTANTIATE(ForwardParams);
SSM_INSTANTIATE(ChunkScanUpdate);
SSM_INSTANTIATE(BackwardParams);
SSM_INSTANTIATE(StatesParams);
SSM_INSTANTIATE(StatesBackwardParams);
SSM_INSTANTIATE(ReadoutParams);
SSM_INSTANTIATE(ReadoutBackwardParams);

}  // namespace ssm::cuda::chunk_scan
