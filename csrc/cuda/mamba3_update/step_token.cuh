// The step's token in shared memory: how it gets there, and how it becomes the factors of a tile.
//
// There are 18 small tensors, each with its own type and strides. A thread that read an element of
// each would spend more instructions on finding them than on S. So every thread runs the same code
// on one or two vectors, and its index says which tensor they are from.
#pragma once

#include "cuda/common/mamba3_formulas.cuh"
#include "cuda/mamba3_update/step_states.cuh"

namespace ssm::cuda::mamba3_update {

// The values are float32, and those that the call or the tile lacks are zero. A kernel of one rank
// serves SISO, and does not load the weights. `prepare` works in place:
//
//   B, C      become k and q
//   rate      becomes the new phase
//   x_weight  becomes the factor of k
//   z_weight  becomes the factor of the last k
//   y_weight  becomes the factor of the output, with the gate
template <int kRanks, typename Part>
class StagedToken {
 public:
  __device__ __forceinline__ float* of(Input input, unsigned rank = 0) {
    if (input < kXWeight) return by_state_[input - kB][rank];
    if (input < kX) return weights_[input - kXWeight][rank];
    return input < kDt ? runs_[input - kX] : single_[input - kDt];
  }

  // This is D x x_weight.
  __device__ __forceinline__ float skip(unsigned rank, unsigned channel) const {
    return skips_[rank][channel];
  }

  // The whole block calls this. A negative slot reads as zero.
  __device__ __forceinline__ void load(const StepArgs& args, const Tile& tile, unsigned row,
                                       int64_t slot, unsigned head) {
    constexpr int kPasses = (kRuns * kRunVectors + Part::kThreads - 1) / Part::kThreads;
    GenericIo::Raw raw[kPasses];
    Piece pieces[kPasses];
    int counts[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const Piece piece = pieces[i] =
          loaded_piece(threadIdx.x / kRunVectors + i * Part::kThreads / kRunVectors);
      const bool is_pool = piece.input == kLastK || piece.input == kLastX || piece.input == kPhase;
      const Place place = place_of(args, tile, piece, is_pool ? slot : row,
                                   piece.input <= kC ? args.group_heads.divide(head) : head);
      counts[i] = place.count;
      GenericIo::load(raw[i], place.at, args.inputs[piece.input], place.count);
    }
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      FloatVector v;
      GenericIo::widen(v, raw[i], args.inputs[pieces[i].input], counts[i], /*flip=*/false);
      if (pieces[i].input >= kDt && first_of_vector() > 0) continue;
      if (!pieces[i].exists) continue;
      *reinterpret_cast<float4*>(staged(pieces[i], 0)) = {v[0], v[1], v[2], v[3]};
      *reinterpret_cast<float4*>(staged(pieces[i], 4)) = {v[4], v[5], v[6], v[7]};
    }
  }

  // Two warps take the pairs, and two others the channels.
  __device__ __forceinline__ void prepare(const StepArgs& args, const Tile& tile) {
    if (threadIdx.x >= 2 * kRunSize) return;
    const float dt = unclamped_dt(args.dt_transform, *of(kDt) + *of(kDtBias));
    const unsigned item = threadIdx.x % kRunSize;
    threadIdx.x < kRunSize ? prepare_pair(args, item, item < tile.turning_pairs.count, dt)
                           : prepare_channel(args, item, dt);
  }

  __device__ __forceinline__ float decay() const { return decay_; }

  // Stores the prepared token in the three small pools. Those by state and by pair are left out
  // unless `with_states` is set, and x unless `with_channels` is.
  __device__ __forceinline__ void store(const StepArgs& args, const Tile& tile, int64_t slot,
                                        unsigned head, bool with_states, bool with_channels) {
    const unsigned run = threadIdx.x / kRunVectors;
    if (run >= 2 * kRanks + 2) return;
    const bool is_k = run < 2 * kRanks, is_x = run == 2 * kRanks;
    if (!(is_x ? with_channels : with_states)) return;
    const Piece from{is_k ? kB : is_x ? kX : kRate, is_k ? run / 2 : 0, run % 2 == 1};
    Piece to = from;
    to.input = is_k ? kLastK : is_x ? kLastX : kPhase;
    const Place place = place_of(args, tile, to, slot, head);
    FloatVector values;
    load_floats(values, staged(from, 0), staged(from, 4));
    GenericIo::store(place.at, values, args.inputs[to.input], place.count, /*flip=*/false);
  }

 private:
  static constexpr int kRunVectors = kRunSize / kVectorSize;
  static constexpr int kStateRuns = (kXWeight - kB) * kRanks * 2;
  static constexpr int kWeightRuns = kRanks > 1 ? (kX - kXWeight) * kRanks : 0;
  static constexpr int kRuns = kStateRuns + kWeightRuns + kInputs - kX;

  // This names one run of one input. Eight threads move it, a vector each.
  struct Piece {
    Input input;
    unsigned rank;
    bool is_high;
    bool exists = true;
  };

  struct Place {
    char* at;
    int count;
  };

  static __device__ __forceinline__ int first_of_vector() {
    return threadIdx.x % kRunVectors * kVectorSize;
  }

  static __device__ __forceinline__ Piece loaded_piece(unsigned run) {
    if (run < kStateRuns) return {Input(kB + run / (2 * kRanks)), run / 2 % kRanks, run % 2 == 1};
    run -= kStateRuns;
    if (kRanks > 1 && run < kRanks * (kX - kXWeight))
      return {Input(kXWeight + run / kRanks), run % kRanks, false};
    const unsigned input = kX + run - kWeightRuns;
    return {Input(min(input, kInputs - 1)), 0, false, input < kInputs};
  }

  static __device__ __forceinline__ Place place_of(const StepArgs& args, const Tile& tile,
                                                   const Piece& piece, int64_t row, unsigned head) {
    const Run run = piece.input < kXWeight ? tile.states(piece.is_high)
                    : piece.input < kRate  ? tile.channels
                    : piece.input < kDt    ? tile.turning_pairs
                                           : Run{0, 1};
    const InputView& view = args.inputs[piece.input];
    const bool exists =
        piece.exists & (view.data != nullptr) & (row >= 0) & (piece.rank < args.ranks);
    return {view.at(run.first + first_of_vector(), row, head, piece.rank),
            exists ? max(min(run.count - first_of_vector(), kVectorSize), 0) : 0};
  }

  // Returns where the thread's vector has its four values from `first` on.
  __device__ __forceinline__ float* staged(const Piece& piece, int first) {
    const unsigned within = first_of_vector() + first;
    return of(piece.input, piece.rank) +
           (piece.input < kXWeight ? Part::staged(piece.is_high * kRunSize + within) : within);
  }

  __device__ __forceinline__ void prepare_pair(const StepArgs& args, unsigned pair, bool turns,
                                               float dt) {
    const float phase = wrapped_phase(fmaf(phase_speed(of(kRate)[pair]), dt, of(kPhase)[pair]));
    of(kRate)[pair] = phase;
    float sine, cosine;
    sincospif(phase * kInversePi, &sine, &cosine);
    const unsigned first = Part::staged(args.has_halves ? pair : 2 * pair);
    const unsigned second = Part::staged(args.has_halves ? pair + kRunSize : 2 * pair + 1);
    float2 pairs[2 * kRanks];
#pragma unroll
    for (int i = 0; i < 2 * kRanks; ++i) {
      const float *row = of(i % 2 ? kC : kB, i / 2), *bias = of(i % 2 ? kCBias : kBBias, i / 2);
      pairs[i] = {row[first] + bias[first], row[second] + bias[second]};
    }
#pragma unroll
    for (int i = 0; i < 2 * kRanks; ++i) {
      float* const row = of(i % 2 ? kC : kB, i / 2);
      const auto [a, b] = pairs[i];
      row[first] = turns ? fmaf(a, cosine, -b * sine) : a;
      row[second] = turns ? fmaf(a, sine, b * cosine) : b;
    }
  }

  __device__ __forceinline__ void prepare_channel(const StepArgs& args, unsigned channel,
                                                  float dt) {
    const float decay =
        ptx::exp2(decay_rate(args.A_form, args.A_floor, *of(kA)).log_decay(dt) * kLog2e);
    const float x = of(kX)[channel], z = of(kZ)[channel], trap = *of(kTrap);
    const float now = dt * sigmoid(trap) * x,
                late = decay * dt * sigmoid(-trap) * of(kLastX)[channel];
    const float skip = args.has_D ? *of(kD) * x : 0.0f;
    if (channel == 0) decay_ = decay;
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) {
      float &x_weight = of(kXWeight, rank)[channel], &z_weight = of(kZWeight, rank)[channel],
            &y_weight = of(kYWeight, rank)[channel];
      const bool is_mimo = kRanks > 1 && args.has_x_weight;
      const float of_x = is_mimo ? x_weight : 1.0f, gate = silu(is_mimo ? z * z_weight : z);
      y_weight = (args.has_z ? gate : 1.0f) * (kRanks > 1 && args.has_y_weight ? y_weight : 1.0f);
      x_weight = now * of_x;
      z_weight = late * of_x;
      skips_[rank][channel] = skip * of_x;
    }
  }

  alignas(16) float by_state_[kXWeight - kB][kRanks][kTileColumns];
  alignas(16) float weights_[kX - kXWeight][kRanks][kRunSize];
  alignas(16) float runs_[kDt - kX][kRunSize];
  alignas(16) float single_[kInputs - kDt][kVectorSize];
  float skips_[kRanks][kRunSize], decay_;
};

}  // namespace ssm::cuda::mamba3_update
