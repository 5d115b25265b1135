#include "params/chunk_scan.h"

#include "params/arguments.h"

namespace ssm::chunk_scan {

ForwardParams read(const Arguments& args) {
  const char* first = args.find("B").present ? "B" : "C";
  const Operand x = args.floating("x").has_rank("(batch, length, H, P)", 4);
  const Operand projection = args.floating(first).has_rank("(batch, length, G, N)", 4);
  ForwardParams params{};
  Shape& s = params.shape;
  s.batch = x.size(0);
  s.length = x.size(1);
  s.heads = x.size(2);
  s.head_dim = x.size(3);
  s.groups = projection.size(2);
  s.states = projection.size(3);

  Inputs& in = params.in;
  in.x = x;
  const auto B_shape = {s.batch, s.length, s.groups, s.states};
  in.B = args.floating("B").has_shape("(batch, length, G, N)", B_shape);
  args.check_groups(first, s.groups, s.heads, "heads");
  in.C = args.floating("C").has_shape("(batch, length, G, N)", B_shape);
  in.dt = args.floating("dt").has_shape("(batch, length, H)", {s.batch, s.length, s.heads});
  in.A = args.floating("A").has_shape("(H,)", {s.heads});
  in.D = args.per_head_or_channel("D", s.heads, s.head_dim);
  in.z = args.floating("z").has_shape("(batch, length, H, P)",
                                      {s.batch, s.length, s.heads, s.head_dim});
  in.dt_bias = args.floating("dt_bias").has_shape("(H,)", {s.heads});
  in.dt_transform = args.dt_transform();
  in.sequences = args.sequences(s.batch, s.length);
  s.state_rows = in.sequences.state_rows(s.batch);
  const char* axes =
      in.sequences.cu_seqlens.present() ? "(sequences, H, P, N)" : "(batch, H, P, N)";
  in.initial_state =
      args.floating("initial_state").has_shape(axes, {s.state_rows, s.heads, s.head_dim, s.states});
  return params;
}

}  // namespace ssm::chunk_scan
