#include "cuda/chunk_scan/mamba3/edges.cuh"
#include "cuda/chunk_scan/mamba3/tokens.cuh"
#include "cuda/common/sequences.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {
namespace {

using tiles::lane;

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

struct StateViews {
  DeviceView<3> phase, x;
  DeviceView<4> S, B;

  StateViews() = default;
  explicit StateViews(const States& states)
      : phase(states.phase), x(states.x), S(states.S), B(states.B) {}
};

// What all these kernels know of the call.
struct Call {
  Args mamba3;
  Tokens tokens;
  GivenOrder order;
  TensorView cu_seqlens;
  DeviceView<4> x;
  const void* B;  // This is Context::B.
  DType type;
  const float* last_phases;
  int length, heads, head_dim, channels, pairs;

  Call() = default;
  explicit Call(const Context& context)
      : mamba3(context.args),
        tokens(context.in),
        order(context.order()),
        cu_seqlens(context.in.sequences.cu_seqlens),
        x(context.in.x),
        B(context.B.data),
        type(context.type),
        last_phases(context.last_phases),
        length(context.shape.length),
        heads(context.shape.heads),
        head_dim(context.shape.head_dim),
        channels(context.channels()),
        pairs(context.shape.pairs) {}
};

// One head of one sequence.
struct Edge {
  const Call& all;
  int64_t row;
  int head;
  SequenceRange range = sequence_range(all.cu_seqlens, row, all.length);

  static __device__ __forceinline__ Edge of_block(const Call& all) {
    return {all, blockIdx.x / all.heads, static_cast<int>(blockIdx.x % all.heads)};
  }

  __device__ __forceinline__ bool is_empty() const { return range.length == 0; }
  __device__ __forceinline__ int64_t index() const { return row * all.heads + head; }
  __device__ __forceinline__ int64_t last_token() const { return range.begin + range.length - 1; }

  __device__ __forceinline__ float first_late() const {
    const Tokens::Raw raw = all.tokens.fetch(range.batch, range.begin, head, !is_empty());
    return all.tokens.token(raw, !is_empty()).late();
  }

  // Returns the offset in W of a channel and a packed column.
  __device__ __forceinline__ int64_t in_tiles(int channel, int packed) const {
    return (index() * all.channels + channel) * all.mamba3.state_width + tile_column(packed);
  }

  __device__ __forceinline__ float x_weight(int rank, int channel) const {
    const Mixing& mixing = all.mamba3.mixing;
    if (!mixing.x_weight) return 1.0f;
    return mixing.x_weight[(int64_t{rank} * all.heads + head) * mixing.width + channel];
  }

  // Returns the offset of the last token's row in B, or in its gradient.
  __device__ __forceinline__ int64_t last_B(int rank) const {
    const Args& m = all.mamba3;
    const int64_t batch_row = ((range.batch * all.length + last_token()) << m.rank_shift) + rank;
    return (batch_row * m.groups + head / (all.heads / m.groups)) * m.state_width;
  }

  // Turns a pair by the last phase, or with a `sense` of -1 turns it back.
  __device__ __forceinline__ float2 turned(float2 values, int pair, float sense) const {
    if (pair >= all.pairs) return values;
    float sine, cosine;
    sincospif(2.0f * sense * all.last_phases[index() * all.mamba3.phases.width + pair], &sine,
              &cosine);
    return {values.x * cosine - values.y * sine, values.x * sine + values.y * cosine};
  }

  // Returns one pair of the last token's k.
  __device__ __forceinline__ float2 last_key(int rank, int pair) const {
    const Args& m = all.mamba3;
    const float* bias = m.bias[0] + (int64_t{rank} * all.heads + head) * m.state_width + 2 * pair;
    const int64_t first = last_B(rank) + tile_column(2 * pair);
    return turned({load_float(all.B, all.type, first) + bias[0],
                   load_float(all.B, all.type, first + 1) + bias[1]},
                  pair, 1.0f);
  }

  // Reads a state B, or its gradient, at a packed column.
  __device__ __forceinline__ float of_B(const DeviceView<4>& B, int rank, int packed) const {
    return packed < all.order.states ? B.load(row, rank, head, all.order(packed)) : 0.0f;
  }

  // Returns W x dW for one pair, summed over the channels. Either may be null.
  __device__ __forceinline__ float cross(const float* state, const float* gradient,
                                         int pair) const {
    float sum = 0.0f;
    for (int channel = 0; state && gradient && channel < all.head_dim; ++channel) {
      const int64_t at = in_tiles(channel, 2 * pair);
      sum += state[at] * gradient[at + 1] - state[at + 1] * gradient[at];
    }
    return sum;
  }
};

// Calls body(channel, packed column). The blocks along y share out the channels.
template <typename Body>
__device__ __forceinline__ void each_element(int channels, int width, Body body) {
  const int stride = gridDim.y * kWarps;
  for (int channel = blockIdx.y * kWarps + threadIdx.x / kWarpSize; channel < channels;
       channel += stride) {
#pragma unroll 4
    for (int packed = lane(); packed < width; packed += kWarpSize) body(channel, packed);
  }
}

template <typename Body>
__device__ __forceinline__ void each_index(int count, Body body) {
  for (int i = threadIdx.x; i < count; i += kThreads) body(i);
}

// Calls body(rank, i) for each i below `count`.
template <typename Body>
__device__ __forceinline__ void each_of_ranks(int ranks, int count, Body body) {
  each_index(ranks * count, [&](int i) { body(i / count, i % count); });
}

__device__ __forceinline__ void pass_through(const StateViews& to, const StateViews& from,
                                             const Edge& edge) {
  const Call& all = edge.all;
  const auto copy = [](const auto& target, const auto& source, auto... index) {
    target.store(source.load(index...), index...);
  };
  each_element(all.head_dim, all.order.states,
               [&](int p, int n) { copy(to.S, from.S, edge.row, edge.head, p, n); });
  if (blockIdx.y > 0) return;
  each_index(all.pairs, [&](int k) { copy(to.phase, from.phase, edge.row, edge.head, k); });
  each_index(all.head_dim, [&](int p) { copy(to.x, from.x, edge.row, edge.head, p); });
  each_of_ranks(all.mamba3.ranks, all.order.states,
                [&](int rank, int n) { copy(to.B, from.B, edge.row, rank, edge.head, n); });
}

struct EnterArgs {
  Call all;
  StateViews given;
  float* first;
};

__global__ void __launch_bounds__(kThreads)
    enter_states_kernel(const __grid_constant__ EnterArgs args) {
  const Call& all = args.all;
  const StateViews& given = args.given;
  const Edge edge = Edge::of_block(all);
  const int ranks = given.B.data && given.x.data ? all.mamba3.ranks : 0;
  const float late = ranks > 0 ? edge.first_late() : 0.0f;
  each_element(all.channels, all.mamba3.state_width, [&](int channel, int packed) {
    float value = 0.0f;
    if (channel < all.head_dim && packed < all.order.states) {
      float key = 0.0f;
      for (int rank = 0; rank < ranks; ++rank) {
        key = fmaf(edge.x_weight(rank, channel), edge.of_B(given.B, rank, packed), key);
      }
      value = given.S.load(edge.row, edge.head, channel, all.order(packed));
      if (ranks > 0) value = fmaf(late * given.x.load(edge.row, edge.head, channel), key, value);
    }
    args.first[edge.in_tiles(channel, packed)] = value;
  });
}

struct LeaveArgs {
  Call all;
  StateViews initial, final;
  const float* last;
};

__global__ void __launch_bounds__(kThreads)
    leave_states_kernel(const __grid_constant__ LeaveArgs args) {
  const Call& all = args.all;
  const StateViews& final = args.final;
  const Edge edge = Edge::of_block(all);
  if (edge.is_empty()) return pass_through(final, args.initial, edge);
  each_element(all.head_dim, all.order.states, [&](int channel, int packed) {
    final.S.store(__ldg(args.last + edge.in_tiles(channel, packed)), edge.row, edge.head, channel,
                  all.order(packed));
  });
  if (blockIdx.y > 0) return;
  each_index(all.pairs, [&](int pair) {
    const float revolutions = all.last_phases[edge.index() * all.mamba3.phases.width + pair];
    const float phase = (revolutions < 0.0f ? revolutions + 1.0f : revolutions) * kTwoPi;
    final.phase.store(phase >= kTwoPi ? 0.0f : phase, edge.row, edge.head, pair);
  });
  each_index(all.head_dim, [&](int channel) {
    final.x.store(all.x.load(edge.range.batch, edge.last_token(), edge.head, channel), edge.row,
                  edge.head, channel);
  });
  each_of_ranks(all.mamba3.ranks, all.order.states, [&](int rank, int packed) {
    const float2 key = edge.last_key(rank, packed / 2);
    final.B.store(packed % 2 ? key.y : key.x, edge.row, rank, edge.head, all.order(packed));
  });
}

struct GradientArgs {
  Call all;
  StateViews initial, grad_initial, grad_final;
  DeviceView<4> grad_x;
  ChunkTable chunks;
  const float *first, *grad_first, *last, *grad_last;
  float *from_final, *grad_first_late, *grad_B_bias, *grad_x_weight;

  GradientArgs(const EdgeGradients& grad, const Context& context)
      : all(context),
        initial(context.in.initial),
        grad_initial(grad.initial),
        grad_final(grad.final),
        grad_x(grad.x),
        chunks(grad.chunks),
        first(grad.first),
        grad_first(grad.grad_first),
        last(grad.last),
        grad_last(grad.grad_last),
        from_final(grad.from_final),
        grad_first_late(grad.first_late),
        grad_B_bias(grad.B_bias),
        grad_x_weight(grad.x_weight) {}

  __device__ __forceinline__ float2 grad_last_key(const Edge& edge, int rank, int pair) const {
    return {edge.of_B(grad_final.B, rank, 2 * pair), edge.of_B(grad_final.B, rank, 2 * pair + 1)};
  }
};

// Every advance of a sequence moves its final phase, and turns its final S and B.
__global__ void __launch_bounds__(kThreads)
    final_phases_kernel(const __grid_constant__ GradientArgs args) {
  const Call& all = args.all;
  const Edge edge = Edge::of_block(all);
  each_index(all.mamba3.phases.width, [&](int pair) {
    float sum = 0.0f;
    if (pair < all.pairs && !edge.is_empty()) {
      sum = args.grad_final.phase.load(edge.row, edge.head, pair) +
            edge.cross(args.last, args.grad_last, pair);
      for (int rank = 0; args.grad_final.B.data && rank < all.mamba3.ranks; ++rank) {
        const float2 key = edge.last_key(rank, pair),
                     gradient = args.grad_last_key(edge, rank, pair);
        sum += key.x * gradient.y - key.y * gradient.x;
      }
    }
    args.from_final[edge.index() * all.mamba3.phases.width + pair] = sum;
  });
}

// A block has one group of one sequence, and a thread sums one pair of a rank over the heads.
__global__ void __launch_bounds__(kThreads)
    final_B_kernel(const __grid_constant__ GradientArgs args) {
  const Call& all = args.all;
  const Args& m = all.mamba3;
  const int group_heads = all.heads / m.groups, first_head = blockIdx.x % m.groups * group_heads;
  const Edge of_group{all, blockIdx.x / m.groups, first_head};
  if (of_group.is_empty()) return;
  each_of_ranks(m.ranks, (all.order.states + 1) / 2, [&](int rank, int pair) {
    float2 sum{};
    for (Edge edge = of_group; edge.head < first_head + group_heads; ++edge.head) {
      const float2 gradient = edge.turned(args.grad_last_key(edge, rank, pair), pair, -1.0f);
      sum = add(sum, gradient);
      if (!args.grad_B_bias) continue;
      const int64_t bias_row = ((edge.row << m.rank_shift) + rank) * all.heads + edge.head;
      reinterpret_cast<float2*>(args.grad_B_bias + bias_row * m.state_width)[pair] = gradient;
    }
    if (m.grad.bc[0]) reinterpret_cast<float2*>(m.grad.bc[0] + of_group.last_B(rank))[pair] = sum;
  });
}

// A warp takes a channel at a time, and finds the gradient of each rank's v before `late`.
__device__ __forceinline__ void differentiate_initial_x(const GradientArgs& args, const Edge& edge,
                                                        float late) {
  __shared__ float of_warp[kWarps];
  const Call& all = args.all;
  const Args& m = all.mamba3;
  float grad_late = 0.0f;
  for (int channel = threadIdx.x / kWarpSize; channel < all.head_dim; channel += kWarps) {
    const float x = args.initial.x.load(edge.row, edge.head, channel);
    float grad_x = 0.0f;
    for (int rank = 0; args.initial.B.data && args.initial.x.data && rank < m.ranks; ++rank) {
      float grad_v = 0.0f;
      for (int packed = lane(); packed < all.order.states; packed += kWarpSize) {
        grad_v += args.grad_first[edge.in_tiles(channel, packed)] *
                  edge.of_B(args.initial.B, rank, packed);
      }
      grad_v = sum_warp(grad_v);
      grad_x = fmaf(grad_v, edge.x_weight(rank, channel), grad_x);
      if (!args.grad_x_weight || lane() > 0) continue;
      const int64_t weight_row = ((edge.row << m.rank_shift) + rank) * all.heads + edge.head;
      args.grad_x_weight[weight_row * m.mixing.width + channel] = late * grad_v * x;
    }
    grad_late = fmaf(grad_x, x, grad_late);
    if (lane() == 0) args.grad_initial.x.store(late * grad_x, edge.row, edge.head, channel);
  }
  if (lane() == 0) of_warp[threadIdx.x / kWarpSize] = grad_late;
  __syncthreads();  // Every warp has written its term.
  const float total = sum_warp(lane() < kWarps ? of_warp[lane()] : 0.0f);
  if (args.grad_first_late && threadIdx.x == 0) args.grad_first_late[edge.index()] = total;
}

__global__ void __launch_bounds__(kThreads)
    initial_states_kernel(const __grid_constant__ GradientArgs args) {
  const Call& all = args.all;
  const StateViews& grad = args.grad_initial;
  const Edge edge = Edge::of_block(all);
  if (edge.is_empty()) return pass_through(grad, args.grad_final, edge);
  each_index(args.grad_final.x.data ? all.head_dim : 0, [&](int channel) {
    const int64_t batch = edge.range.batch, token = edge.last_token();
    const float sum = args.grad_x.load(batch, token, edge.head, channel) +
                      args.grad_final.x.load(edge.row, edge.head, channel);
    args.grad_x.store(sum, batch, token, edge.head, channel);
  });
  // Under seq_idx the final states may be those of a later sequence.
  const ChunkTable& chunks = args.chunks;
  const bool reaches_final =
      args.from_final &&
      (!chunks.outer_rows || chunks.at(edge.row, 0).sequence_end == chunks.length);
  each_index(grad.phase.data ? all.pairs : 0, [&](int pair) {
    const float from_final =
        reaches_final ? args.from_final[edge.index() * all.mamba3.phases.width + pair] : 0.0f;
    grad.phase.store(from_final - edge.cross(args.first, args.grad_first, pair), edge.row,
                     edge.head, pair);
  });
  each_element(grad.S.data ? all.head_dim : 0, all.order.states, [&](int channel, int packed) {
    grad.S.store(args.grad_first[edge.in_tiles(channel, packed)], edge.row, edge.head, channel,
                 all.order(packed));
  });
  const float late = edge.first_late();
  each_of_ranks(grad.B.data ? all.mamba3.ranks : 0, all.order.states, [&](int rank, int packed) {
    float sum = 0.0f;
    for (int channel = 0; args.initial.x.data && channel < all.head_dim; ++channel) {
      const float v =
          args.initial.x.load(edge.row, edge.head, channel) * edge.x_weight(rank, channel);
      sum = fmaf(args.grad_first[edge.in_tiles(channel, packed)], v, sum);
    }
    grad.B.store(late * sum, edge.row, rank, edge.head, all.order(packed));
  });
  differentiate_initial_x(args, edge, late);
}

LaunchShape for_each_head(const Context& context) {
  return {context.shape.state_rows * context.shape.heads, kThreads};
}

unsigned channel_blocks(const Context& context) {
  return std::min(ceil_div(context.channels(), 2 * kWarps), kMaxOuterBlocks);
}

}  // namespace

void enter_states(float* first, const States& given, const Context& context, StreamHandle stream) {
  launch(enter_states_kernel, for_each_head(context), stream,
         EnterArgs{Call(context), StateViews(given), first}, channel_blocks(context));
}

void leave_states(const States& final, const float* last, const Context& context,
                  StreamHandle stream) {
  launch(leave_states_kernel, for_each_head(context), stream,
         LeaveArgs{Call(context), StateViews(context.in.initial), StateViews(final), last},
         channel_blocks(context));
}

void differentiate_final_states(const EdgeGradients& grad, const Context& context,
                                StreamHandle stream) {
  const Shape& s = context.shape;
  const GradientArgs args(grad, context);
  if (grad.from_final) launch(final_phases_kernel, for_each_head(context), stream, args);
  if (!grad.final.B.present() || s.heads == 0) return;
  launch(final_B_kernel, {s.state_rows * s.groups, kThreads}, stream, args);
}

void differentiate_initial_states(const EdgeGradients& grad, const Context& context,
                                  StreamHandle stream) {
  if (!grad.grad_first && !grad.final.x.present()) return;
  launch(initial_states_kernel, for_each_head(context), stream, GradientArgs(grad, context));
}

}  // namespace ssm::cuda::chunk_scan::mamba3
