#include "params/s5.h"

namespace ssm::s5 {
namespace {

int64_t check_modes(const Checker& check, const Dynamics& d) {
  check.floating("dt", d.dt);
  check.floating("deltaA", d.deltaA);
  check.complex("A", d.A);
  check.rank("A", d.A, "(P,)", 1);
  return d.A.size[0];
}

void check_steps(const Checker& check, const Dynamics& d, const char* axes,
                 std::initializer_list<int64_t> sizes) {
  for (const auto& [name, steps] : {std::pair{"dt", d.dt}, {"deltaA", d.deltaA}}) {
    if (steps.rank == 1) {
      check.shape(name, steps, "(P,)", {d.A.size[0]});
    } else {
      check.shape(name, steps, axes, sizes);
    }
  }
}

}  // namespace

Discretization discretization_of(const Checker& check, int64_t number) {
  if (number < 0 || number > static_cast<int>(Discretization::kDirac)) {
    check.fail("discretization must be 0 (bilinear), 1 (zoh) or 2 (dirac), got " +
               std::to_string(number));
  }
  return static_cast<Discretization>(number);
}

StepShape check(const ScanInputs& in) {
  const Checker check(kScanName);
  const StepShape s{in.Bx.size[0], in.Bx.size[1], check_modes(check, in.dynamics)};
  check.complex("Bx", in.Bx);
  check.complex("initial_state", in.initial_state);
  check.shape("Bx", in.Bx, "(batch, length, P)", {s.batch, s.length, s.dim});
  check_steps(check, in.dynamics, "(batch, length, P)", {s.batch, s.length, s.dim});
  check.shape("initial_state", in.initial_state, "(batch, P)", {s.batch, s.dim});
  check.sequences(in.sequences, s.batch, s.length);
  return s;
}

void check(const UpdateParams& p) {
  const Checker check(kUpdateName);
  check.floating("x", p.x);
  check.floating("D", p.D);
  check.complex("B", p.B);
  check.complex("C", p.C);
  check.complex("state", p.state);
  check.rank("x", p.x, "(batch, H)", 2);
  const int64_t batch = p.batch(), features = p.features(), modes = check_modes(check, p.dynamics);
  check_steps(check, p.dynamics, "(batch, P)", {batch, modes});
  check.shape("B", p.B, "(P, H)", {modes, features});
  check.shape("C", p.C, "(H, P)", {features, modes});
  if (p.D.rank == 2) {
    check.shape("D", p.D, "(H, H)", {features, features});
  } else {
    check.shape("D", p.D, "(H,)", {features});
  }
  check.shape("state", p.state, "(batch, P)", {batch, modes});
  check.writable("state", p.state);
}

}  // namespace ssm::s5
