// S5's step in two passes: every mode takes its input, and then every output reads the new state.
#include "cpu/common/row_dots.h"
#include "cpu/s5/kernels.h"
#include "cpu/s5/modes.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

template <Discretization kKind>
void advance(const s5::UpdateParams& p, const Channels& modes) {
  const ssm::s5::Dynamics& d = p.dynamics;
  const ComplexVec Bx = row_dots<ComplexVec, Vec>(
      p.B, p.x, modes, [](ComplexVec b, Vec x) SSM_ALWAYS { return scaled(b, x); });
  const S5Step<kKind> step(modes_of(d, modes), ssm::s5::StepOptions(d), modes.load<Vec>(d.dt),
                           modes.load<Vec>(d.deltaA));
  modes.store(step.decay.apply(modes.load<ComplexVec>(p.state), step.input(Bx)), p.state);
}

void read_out(const s5::UpdateParams& p, const Channels& features) {
  const auto real_part = [](ComplexVec c, ComplexVec h) SSM_ALWAYS { return (c * h).re; };
  Vec y = p.output_scale() * row_dots<ComplexVec, ComplexVec>(p.C, p.state, features, real_part);
  if (p.D.rank == 1) y += features.load<Vec>(p.D) * features.load<Vec>(p.x);
  if (p.D.rank == 2) y += row_dots(p.D, p.x, features);
  features.store(y, p.y);
}

}  // namespace

void s5_update(const s5::UpdateParams& p, int threads) {
  with_discretization(p.dynamics.discretization, [&](auto kind) {
    for_each_output(p.batch(), p.modes(), threads,
                    [&](const Channels& modes) { advance<kind>(p, modes); });
  });
  for_each_output(p.batch(), p.features(), threads,
                  [&](const Channels& features) { read_out(p, features); });
}

}  // namespace ssm::cpu::SSM_CPU_ISA
