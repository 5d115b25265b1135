#include "params/chunk_scan.h"

#include "params/checker.h"

namespace ssm::chunk_scan {

Shape check(const Inputs& in, const char* op) {
  const Checker check(op);
  const char* name = in.B.present() ? "B" : "C";
  const TensorView& first = in.B.present() ? in.B : in.C;
  check.floating(in);
  check.rank("x", in.x, "(batch, length, H, P)", 4);
  check.rank(name, first, "(batch, length, G, N)", 4);
  Shape s{in.x.size[0], in.x.size[1], in.x.size[2], in.x.size[3], first.size[2], first.size[3], 0};
  check.shape(name, first, "(batch, length, G, N)", {s.batch, s.length, s.groups, s.states});
  check.groups(name, s.groups, s.heads, "heads");
  check.shape("dt", in.dt, "(batch, length, H)", {s.batch, s.length, s.heads});
  check.shape("A", in.A, "(H,)", {s.heads});
  check.shape("C", in.C, "(batch, length, G, N)", {s.batch, s.length, s.groups, s.states});
  if (in.D.rank == 2) {
    check.shape("D", in.D, "(H, P)", {s.heads, s.head_dim});
  } else {
    check.rank("D", in.D, "(H,) or (H, P)", 1);
    check.shape("D", in.D, "(H,)", {s.heads});
  }
  check.shape("z", in.z, "(batch, length, H, P)", {s.batch, s.length, s.heads, s.head_dim});
  check.shape("dt_bias", in.dt_bias, "(H,)", {s.heads});
  check.dt_transform(in.dt_transform);
  check.sequences(in.sequences, s.batch, s.length);
  s.state_rows = in.sequences.state_rows(s.batch);
  check.shape("initial_state", in.initial_state,
              in.sequences.cu_seqlens.present() ? "(sequences, H, P, N)" : "(batch, H, P, N)",
              {s.state_rows, s.heads, s.head_dim, s.states});
  return s;
}

}  // namespace ssm::chunk_scan
