#include "params/selective_scan.h"

#include "params/checker.h"

namespace ssm::selective_scan {
namespace {

int64_t check_projection(const Checker& check, const char* name, const TensorView& view,
                         const Shape& s) {
  if (view.rank == 3) {
    check.shape(name, view, "(batch, N, length)", {s.batch, s.states, s.length});
    return 1;
  }
  check.rank(name, view, "(batch, N, length) or (batch, G, N, length)", 4);
  const int64_t groups = view.size[1];
  check.shape(name, view, "(batch, G, N, length)", {s.batch, groups, s.states, s.length});
  check.groups(name, groups, s.dim, "channels");
  return groups;
}

}  // namespace

Shape check(const Inputs& in, const char* op) {
  const Checker check(op);
  check.floating(in);
  check.rank("x", in.x, "(batch, dim, length)", 3);
  check.rank("A", in.A, "(dim, N)", 2);
  Shape s{in.x.size[0], in.x.size[1], in.x.size[2], in.A.size[1], 1, 0};
  check.shape("dt", in.dt, "(batch, dim, length)", {s.batch, s.dim, s.length});
  check.shape("A", in.A, "(dim, N)", {s.dim, s.states});
  s.groups = check_projection(check, "B", in.B, s);
  const int64_t c_groups = check_projection(check, "C", in.C, s);
  if (c_groups != s.groups) {
    check.fail("C must have the " + std::to_string(s.groups) + " groups of B, got " +
               std::to_string(c_groups));
  }
  check.shape("D", in.D, "(dim,)", {s.dim});
  check.shape("z", in.z, "(batch, dim, length)", {s.batch, s.dim, s.length});
  check.shape("dt_bias", in.dt_bias, "(dim,)", {s.dim});
  check.dt_transform(in.dt_transform);
  check.sequences(in.sequences, s.batch, s.length);
  s.state_rows = in.sequences.state_rows(s.batch);
  check.shape("initial_state", in.initial_state,
              in.sequences.cu_seqlens.present() ? "(sequences, dim, N)" : "(batch, dim, N)",
              {s.state_rows, s.dim, s.states});
  return s;
}

}  // namespace ssm::selective_scan
