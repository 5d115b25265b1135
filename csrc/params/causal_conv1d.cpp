#include "params/causal_conv1d.h"

#include <algorithm>

namespace ssm::causal_conv1d {
namespace {

Shape check_filter(const Checker& check, const Inputs& in, int64_t length) {
  check.floating("x", in.x);
  check.floating("weight", in.weight);
  check.floating("bias", in.bias);
  check.rank("weight", in.weight, "(dim, width)", 2);
  Shape s{in.x.size[0], in.x.size[1], length, in.weight.size[1], 0, in.weight.size[1] - 1};
  check.shape("weight", in.weight, "(dim, width)", {s.dim, s.width});
  if (s.width < 1) check.fail("weight must have a width of at least 1, got 0");
  check.shape("bias", in.bias, "(dim,)", {s.dim});
  check.sequences(in.sequences, s.batch, s.length);
  s.state_rows = in.sequences.state_rows(s.batch);
  return s;
}

}  // namespace

bool is_silu(const Checker& check, int64_t activation) {
  if (activation != 0 && activation != 1) {
    check.fail("activation must be 0 (none) or 1 (silu), got " + std::to_string(activation));
  }
  return activation == 1;
}

Shape check(const Inputs& in) {
  const Checker check(kName);
  check.floating("initial_state", in.state);
  check.rank("x", in.x, "(batch, dim, length)", 3);
  const Shape s = check_filter(check, in, in.x.size[2]);
  const bool packed = in.sequences.cu_seqlens.present();
  check.shape("initial_state", in.state,
              packed ? "(sequences, dim, width - 1)" : "(batch, dim, width - 1)",
              {s.state_rows, s.dim, s.kept});
  return s;
}

Shape check_update(const Inputs& in, const Slots& slots) {
  const Checker check(kUpdateName);
  const bool one_step = in.x.rank == 2, packed = in.sequences.cu_seqlens.present();
  check.floating("state", in.state);
  if (!one_step) check.rank("x", in.x, "(batch, dim) or (batch, dim, length)", 3);
  Shape s = check_filter(check, in, one_step ? 1 : in.x.size[2]);
  check.rank("state", in.state, "(slots, dim, width - 1 or more)", 3);
  s.kept = std::max(s.kept, in.state.size[2]);
  check.shape("state", in.state, "(slots, dim, width - 1 or more)",
              {in.state.size[0], s.dim, s.kept});
  check_slots(check, slots, in.state, packed ? "sequences" : "batch", s.state_rows,
              one_step || packed ? kNoTokenAxis : s.length);
  return s;
}

}  // namespace ssm::causal_conv1d
