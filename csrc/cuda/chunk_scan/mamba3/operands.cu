#include "cuda/chunk_scan/mamba3/edges.cuh"
#include "cuda/chunk_scan/mamba3/operands.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {
namespace {

int rank_shift_of(const Shape& shape) {
  return lane_shift_for(shape.ranks, ssm::mamba3::kMaxRanks);
}

int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

int64_t at_least_1(int64_t count) { return std::max<int64_t>(count, 1); }

}  // namespace

Problem problem_of(const Shape& s, const Inputs& in) {
  Problem p;
  p.rank_shift = rank_shift_of(s);
  p.mixes_ranks = in.is_mimo();
  p.shape.batch = s.batch;
  p.shape.length = s.length << p.rank_shift;
  p.shape.heads = s.heads;
  p.shape.head_dim = at_least_1(s.head_dim);
  p.shape.groups = s.groups;
  p.shape.states = round_up(at_least_1(s.states), kTileStates);
  p.shape.state_rows = s.state_rows;
  p.in.D = in.D;
  p.in.sequences = in.sequences;
  if (!in.is_mimo()) {
    p.in.x = in.x;
    p.in.z = in.z;
  }
  return p;
}

Operands::Operands(const Shape& s, const Inputs& in, const Plan& plan, Workspace& workspace)
    : context{s, in, plan.type},
      x_(stage_if_mimo(in.x, workspace)),
      z_(stage_if_mimo(in.z, workspace)) {
  // A workspace that is only measured starts at null, which for the later buffers means absent.
  workspace.take<char>(1);
  Args& args = context.args;
  args.ranks = s.ranks;
  args.rank_shift = rank_shift_of(s);
  args.groups = s.groups;
  args.state_width = plan.state_tiles * plan.state_tile_size();
  TensorView projection = projection_shape();
  projection.dtype = plan.type;
  GivenOrder tile_order = context.order();
  tile_order.from_tiles = true;
  const auto pack_projection = [&](const TensorView& given) {
    const int64_t rows = s.length << args.rank_shift;
    return contiguous({packed<void>(given, projection, workspace, tile_order),
                       plan.type,
                       4,
                       {s.batch, rows, s.groups, args.state_width}});
  };
  context.B = pack_projection(in.B);
  context.C = pack_projection(in.C);
  args.bias[0] = packed(as_packed_parameter(in.B_bias), bias_shape(), workspace, context.order());
  args.bias[1] = packed(as_packed_parameter(in.C_bias), bias_shape(), workspace, context.order());
  args.row_weights = workspace.take<RowWeights>(s.batch * s.heads * (s.length << args.rank_shift));
  pack_phases(workspace);
  if (in.is_mimo()) pack_weights(workspace);
  if (in.initial.S.present() || (in.initial.B.present() && in.initial.x.present())) {
    first_state = take_states(workspace);
  }
}

template <typename T>
T* Operands::packed(const TensorView& given, const TensorView& shape, Workspace& workspace,
                    GivenOrder order, Conversion conversion) {
  const TensorView view = workspace.take_contiguous(shape);
  jobs_.add(given, view, order, conversion);
  return static_cast<T*>(view.data);
}

// Rates that are expanded over the heads are packed once.
void Operands::pack_phases(Workspace& workspace) {
  const Shape& s = context.shape;
  const Inputs& in = context.in;
  PhaseTable& table = context.args.phases;
  table.width = round_up(s.pairs, kTilePairs);
  table.slots = (s.length << context.args.rank_shift) / kChunkSteps + 1;
  table.speed_heads = in.rate.stride[2] == 0 ? std::min<int64_t>(s.heads, 1) : s.heads;
  table.of_tokens = workspace.take<float>(s.batch * s.heads * s.length * table.width);
  table.of_chunks = workspace.take<float>(s.batch * s.heads * table.slots * table.width);
  context.last_phases = workspace.take<float>(s.state_rows * s.heads * table.width);
  const TensorView speeds{
      nullptr, DType::kFloat32, 5, {s.batch, s.length, 1, table.speed_heads, table.width}};
  table.speeds = packed(unsqueeze(in.rate, 2), speeds, workspace, {}, Conversion::kSpeeds);
  if (!in.initial.phase.present()) return;
  const TensorView phases{nullptr, DType::kFloat32, 5, {s.state_rows, 1, 1, s.heads, table.width}};
  table.initial = packed(unsqueeze(unsqueeze(in.initial.phase, 1), 1), phases, workspace, {},
                         Conversion::kPhases);
}

void Operands::pack_weights(Workspace& workspace) {
  const Inputs& in = context.in;
  Mixing& mixing = context.args.mixing;
  mixing.width = context.tiles_per_head() * kHeadTileChannels;
  mixing.x = TokenTensor(x_.view());
  mixing.z = TokenTensor(z_.view());
  const auto pack = [&](const TensorView& weight, Conversion conversion = Conversion::kNone) {
    return packed(as_packed_parameter(weight), weight_shape(), workspace, {}, conversion);
  };
  mixing.x_weight = pack(in.x_weight);
  if (in.z_weight.present()) mixing.z_weight = pack(in.z_weight);
  mixing.y_weight =
      in.y_weight.present() ? pack(in.y_weight) : pack(in.x_weight, Conversion::kOnes);
}

TensorView Operands::projection_shape() const {
  const Shape& s = context.shape;
  const Args& args = context.args;
  return contiguous({nullptr,
                     DType::kFloat32,
                     5,
                     {s.batch, s.length, args.token_rows(), s.groups, args.state_width}});
}

TensorView Operands::parameter_shape(int64_t width) const {
  return contiguous(
      {nullptr, DType::kFloat32, 5, {1, 1, context.args.token_rows(), context.shape.heads, width}});
}

float* Operands::take_states(Workspace& workspace) const {
  const Shape& s = context.shape;
  return workspace.take<float>(s.state_rows * s.heads * context.channels() *
                               context.args.state_width);
}

TensorView Operands::as_states(float* states) const {
  if (!states) return {};
  const Shape& s = context.shape;
  const TensorView view =
      contiguous({states,
                  DType::kFloat32,
                  4,
                  {s.state_rows, s.heads, context.channels(), context.args.state_width}});
  return with_rows(view, context.in.sequences);
}

Problem Operands::problem() const {
  Problem p = problem_of(context.shape, context.in);
  p.mamba3 = &context;
  p.in.initial_state = as_states(first_state);
  return p;
}

Staged Operands::stage_if_mimo(const TensorView& view, Workspace& workspace) const {
  return {context.in.is_mimo() ? view : TensorView{}, context.type, workspace};
}

void Operands::prepare(Staged::List others, StreamHandle stream) const {
  jobs_.pack(stream);
  Staged::copy_all({{&x_, &z_}, others}, /*inward=*/true, stream);
  if (first_state) enter_states(first_state, context.in.initial, context, stream);
}

}  // namespace ssm::cuda::chunk_scan::mamba3
