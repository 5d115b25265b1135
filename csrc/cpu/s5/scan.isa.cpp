// h_t = Abar_t * h_(t-1) + gain_t * Bx_t, and its derivative. Each step is discretized where it is
// used, in both passes.
#include "cpu/common/sweep.h"
#include "cpu/s5/kernels.h"
#include "cpu/s5/modes.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

// The inputs of a run, in the order of the scan.
struct RunInputs {
  RunValues<Vec> dt, deltaA;
  RunValues<ComplexVec> Bx;

  SSM_INLINE RunInputs(const ssm::s5::ScanInputs& in, const Channels& channels, const Run& run) {
    channels.load(dt, in.dynamics.dt, run, in.reverse);
    channels.load(deltaA, in.dynamics.deltaA, run, in.reverse);
    channels.load(Bx, in.Bx, run, in.reverse);
  }
};

template <Discretization kKind>
struct Forward {
  struct Carried {
    Modes modes;
    ComplexVec h;
  };

  const s5::ForwardParams& p;

  Carried start(const Channels& channels) const {
    return {modes_of(p.in.dynamics, channels), channels.load<ComplexVec>(p.in.initial_state)};
  }

  void advance(const Channels& channels, const Run& run, Carried& carried) const {
    const ssm::s5::StepOptions options(p.in.dynamics);
    const RunInputs in(p.in, channels, run);
    RunValues<ComplexVec> states;
    ComplexVec h = restarts(run, p.in.reverse) ? ComplexVec{} : carried.h;
    for (int i = 0; i < run.steps; ++i) {
      const S5Step<kKind> step(carried.modes, options, in.dt[i], in.deltaA[i]);
      states[i] = h = step.decay.apply(h, step.input(in.Bx[i]));
    }
    carried.h = h;
    channels.store(states, p.h, run, p.in.reverse);
  }

  void finish(const Channels& channels, const Carried& carried) const {
    channels.store(carried.h, p.final_state);
  }
};

template <Discretization kKind>
struct Backward {
  struct Carried {
    Modes modes;
    ComplexVec grad_state;
    LongSum<ComplexVec> grad_A;
    LongSum<Vec> grad_dt, grad_deltaA;
  };

  const s5::BackwardParams& p;
  const s5::Buffers& grad;

  Carried start(const Channels& channels) const {
    Carried carried = Carried();
    carried.modes = modes_of(p.in.dynamics, channels);
    carried.grad_state = channels.load<ComplexVec>(p.grad_final_state);
    return carried;
  }

  void advance(const Channels& channels, const Run& run, Carried& carried) const {
    const bool reverse = p.in.reverse;
    const ssm::s5::StepOptions options(p.in.dynamics);
    const RunInputs in(p.in, channels, run);
    RunValues<ComplexVec> before, grad_h, grad_Bx;
    RunValues<Vec> grad_dt, grad_deltaA;
    channels.load_states(before, p.h, p.in.initial_state, run, reverse);
    channels.load(grad_h, p.grad_h, run, reverse);
    ComplexVec later = carried.grad_state;
    for (int i = run.steps - 1; i >= 0; --i) {
      const S5Step<kKind> step(carried.modes, options, in.dt[i], in.deltaA[i]);
      const ComplexVec g = grad_h[i] + later;
      const auto terms = step.gradients(g, before[i], in.Bx[i]);
      later = step.decay.adjoint().apply(g, ComplexVec{});
      grad_Bx[i] = terms.Bx, grad_dt[i] = terms.dt, grad_deltaA[i] = terms.deltaA;
      carried.grad_A.add(terms.A);
      carried.grad_dt.add(terms.dt);
      carried.grad_deltaA.add(terms.deltaA);
    }
    carried.grad_state = restarts(run, reverse) ? ComplexVec{} : later;
    channels.store(grad_Bx, p.grad.Bx, run, reverse);
    channels.store(grad_dt, grad.dt.steps, run, reverse);
    channels.store(grad_deltaA, grad.deltaA.steps, run, reverse);
  }

  void finish(const Channels& channels, const Carried& carried) const {
    channels.store(carried.grad_state, p.grad.initial_state);
    channels.store(carried.grad_A.total, grad.A.rows);
    channels.store(carried.grad_dt.total, grad.dt.rows);
    channels.store(carried.grad_deltaA.total, grad.deltaA.rows);
  }
};

}  // namespace

void s5_forward(const s5::ForwardParams& p, const SweepPlan& plan) {
  with_discretization(p.in.dynamics.discretization, [&](auto kind) {
    sweep(Forward<kind>{p}, p.shape, p.in.sequences, p.in.reverse, plan);
  });
}

void s5_backward(const s5::BackwardParams& p, const SweepPlan& plan, const s5::Buffers& buffers) {
  with_discretization(p.in.dynamics.discretization, [&](auto kind) {
    sweep(Backward<kind>{p, buffers}, p.shape, p.in.sequences, !p.in.reverse, plan);
  });
  sum_rows(p.grad.dt, buffers.dt.rows);
  sum_rows(p.grad.A, buffers.A.rows);
  sum_rows(p.grad.deltaA, buffers.deltaA.rows);
}

}  // namespace ssm::cpu::SSM_CPU_ISA
