// With u = x + residual, and v = u * silu(z) if the gate comes first or else u:
//
//   y = v / sqrt(mean(v^2) + eps) * weight + bias, times silu(z) if the gate comes last
#include "cuda/rms_norm/launch.h"
#include "cuda/rms_norm/team.cuh"

namespace ssm::cuda::rms_norm {
namespace {

struct ForwardArgs : TeamArgs {
  OctetTensor<4> y, sum;
};

// A thread's octets of one turn.
template <typename Io>
class Turn {
 public:
  __device__ __forceinline__ Turn(const ForwardArgs& args, const Team<Io>& team, Index<Io> first)
      : args_(args) {
    typename Io::Raw x[kHeld];
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      places_[k] = team.place(team.first_row, team.first_row < args.rows, first, k);
      places_[k].load(x[k], args.x), places_[k].load(z_[k], args.z);
    }
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      places_[k].widen(v_[k], x[k], args.x);
      places_[k].add(v_[k], args.residual);
    }
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      places_[k].template store<OtherIo<Io>>(v_[k], args.sum);
      if (args.gates_first) gate(k);
    }
  }

  __device__ __forceinline__ float squares() const {
    float sum = 0.0f;
#pragma unroll
    for (const Octet& octet : v_) {
#pragma unroll
      for (const float v : octet) sum = fmaf(v, v, sum);
    }
    return sum;
  }

  __device__ __forceinline__ void finish(float scale) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
#pragma unroll
      for (float& v : v_[k]) v *= scale;
      places_[k].multiply(v_[k], args_.weight), places_[k].add(v_[k], args_.bias);
      if (args_.gates_last) gate(k);
      places_[k].store(v_[k], args_.y);
    }
  }

 private:
  __device__ __forceinline__ void gate(int k) {
    Octet z;
    places_[k].widen(z, z_[k], args_.z);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) v_[k][i] *= silu(z[i]);
  }

  const ForwardArgs& args_;
  Place<Io> places_[kHeld];
  Octet v_[kHeld];
  typename Io::Raw z_[kHeld];
};

template <typename Io>
__global__ void __launch_bounds__(kMostThreads, Io::kPacked ? 2 : 1)
    norm_kernel(const __grid_constant__ ForwardArgs args) {
  __shared__ float2 room[kWarpSize];
  const Team<Io> team(args);
  float squares = 0.0f, scale = 0.0f;
  team.each_turn([&](Index<Io> first, bool sums, bool finishes) {
    Turn<Io> turn(args, team, first);
    if (sums) squares += turn.squares();
    if (sums && finishes) scale = rsqrtf(team.mean({squares, 0.0f}, room).x + args.eps);
    if (finishes) turn.finish(scale);
  });
}

}  // namespace

void run(const ForwardParams& p, void*, StreamHandle stream) {
  const ForwardArgs args{TeamArgs(p.shape, p.in), OctetTensor<4>(p.y), OctetTensor<4>(p.sum)};
  const int64_t teams = p.shape.size == 0 ? 0 : args.rows * p.shape.groups;
  const auto start = [&](auto io) {
    launch(norm_kernel<decltype(io)>, {ceil_div(teams, args.block_teams), args.threads()}, stream,
           args);
  };
  with_policy(p.shape, {&p.in.x, &p.in.z, &p.y}, {&p.in.weight, &p.in.bias, &p.in.residual, &p.sum},
              start);
}

}  // namespace ssm::cuda::rms_norm
