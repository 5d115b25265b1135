#include "params/linear_scan.h"

namespace ssm::linear_scan {

StepShape check(const Inputs& in) {
  const Checker check(kName);
  check.floating_or_complex("b", in.b);
  check.floating_or_complex("a", in.a);
  check.floating_or_complex("initial_state", in.initial_state);
  check.rank("b", in.b, "(batch, length, dim)", 3);
  const StepShape s{in.b.size[0], in.b.size[1], in.b.size[2]};
  if (in.a.rank == 1) {
    check.shape("a", in.a, "(dim,)", {s.dim});
  } else {
    check.shape("a", in.a, "(batch, length, dim)", {s.batch, s.length, s.dim});
  }
  check.shape("initial_state", in.initial_state, "(batch, dim)", {s.batch, s.dim});
  check.sequences(in.sequences, s.batch, s.length);
  return s;
}

void check_states(const Inputs& in, const char* name, const TensorView& states) {
  const Checker check(kName);
  in.is_complex() ? check.complex(name, states) : check.floating(name, states);
  check.shape(name, states, "(batch, length, dim)", {in.b.size[0], in.b.size[1], in.b.size[2]});
}

}  // namespace ssm::linear_scan
