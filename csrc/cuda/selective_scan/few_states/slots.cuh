// Moves the activations of a pass between global memory and the lanes that scan them.
//
// In global memory neighbouring lanes have neighbouring pieces, so every access is coalesced,
// whatever the type. A piece is a quad where the rows are aligned to that, and otherwise one
// element. Each warp then regroups its own pieces into vectors through shared memory.
#pragma once

#include "cuda/selective_scan/few_states/window.cuh"

namespace ssm::cuda::selective_scan::few_states {

// Slots holds a float for each of a warp's slots. Its rows are padded, so that neither pieces nor
// vectors meet a bank conflict. Slot 0 must be aligned to 16 bytes.
struct Slots {
  static __host__ __device__ constexpr unsigned index(unsigned slot) {
    return slot + slot / kWarpSize * kQuad;
  }

  float value[kSlots + kSlots / kWarpSize * kQuad];

  // These two move kCount values, from slot `first` on.
  template <int kCount = kVectorSize>
  __device__ __forceinline__ void read(float* out, int first = 0) const {
    if constexpr (kCount == 1) *out = value[index(first)];
#pragma unroll
    for (int i = 0; i < kCount / kQuad; ++i) {
      unpack(out + i * kQuad, reinterpret_cast<const float4*>(value + index(first))[i]);
    }
  }

  template <int kCount = kVectorSize>
  __device__ __forceinline__ void write(const float* in, int first = 0) {
    if constexpr (kCount == 1) value[index(first)] = *in;
#pragma unroll
    for (int i = 0; i < kCount / kQuad; ++i) {
      ptx::store_shared(reinterpret_cast<float4*>(value + index(first)) + i, pack(in + i * kQuad));
    }
  }
};

// Returns a struct of Slots, displaced so that `slot` is the first of each.
template <typename T>
__device__ __forceinline__ T* from_slot(T* slots, unsigned slot) {
  return ptx::pinned_shared(
      reinterpret_cast<T*>(reinterpret_cast<float*>(slots) + Slots::index(slot)));
}

// Returns the address of the block's first channel. The kernels keep these in shared memory, since
// the compiler would otherwise work them out in every pass.
__device__ __forceinline__ char* block_start(const TiledView& tensor, const Block& block) {
  return tensor.bytes() + block.batch * tensor.stride[kBatchAxis] +
         block.first_channel * tensor.stride[kChannelAxis];
}

struct InputStarts {
  const char *x, *dt, *z, *bc[2];

  __device__ __forceinline__ void find(const ScanArgs& args, const Extras& extras,
                                       const Block& block) {
    x = block_start(args.x, block);
    dt = block_start(args.dt, block);
    z = block_start(args.z, block);
    bc[kB] = extras.bc[kB].address(block.batch, block.group, 0, 0);
    bc[kC] = extras.bc[kC].address(block.batch, block.group, 0, 0);
  }
};

// Stages one state's B and C for a window. All the threads call it.
__device__ __forceinline__ void stage_bc(Slots (&to)[2], const ScanArgs& args, const Extras& extras,
                                         const InputStarts& starts, const Window& window,
                                         unsigned state) {
  constexpr int kRounds = kSlots / kThreads;
  Fetched fetched[kRounds][2];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int position = window.first + round * kThreads + threadIdx.x;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const auto& view = extras.bc[which];
      const unsigned step = step_at(args, position);
      fetched[round][which] = Fetched::from(starts.bc[which] + view.offset(0, 0, state, step),
                                            view.dtype, extras.has(position));
    }
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      to[which].value[Slots::index(round * kThreads + threadIdx.x)] =
          extras.bc[which].widen(fetched[round][which]);
    }
  }
}

// Each piece starts at the word that has its first element's number.
using Raw = Vector<DType::kFloat32, kVectorSize>;

template <int kPiece>
class Pieces {
 public:
  static constexpr int kCount = kVectorSize / kPiece;
  static constexpr int kRoundSlots = kWarpSize * kPiece;

  // A Place has what the tensors of one pass share.
  struct Place {
    int offset;       // It counts the elements from the block's first channel to the pass's.
    unsigned exists;  // It has a bit for each piece that has real steps of a real channel.
  };

  __device__ __forceinline__ Pieces(const ScanArgs& args, const Extras& extras,
                                    const Window& window)
      : channel_stride_(extras.channel_stride), shift_(window.shift) {
    const int first = threadIdx.x / kWarpSize * kSlots + first_slot();
    unsigned real = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int slot = first + i * kRoundSlots, position = window.position(slot);
      offsets_[i] = ptx::pinned(window.channel(slot) * channel_stride_ + step_at(args, position));
      real |= unsigned{extras.has(position)} << i;
    }
    real_ = ptx::pinned(real);
    rounding_ = ptx::pinned(kRoundSlots - 1 - first);
  }

  // The Slots that `stage` and `store` take start at this slot.
  static __device__ __forceinline__ unsigned first_slot() {
    return threadIdx.x % kWarpSize * kPiece;
  }

  __device__ __forceinline__ Place place(const Block& block, int pass) const {
    const unsigned slots = max(((block.channels - pass) << shift_) + rounding_, 0);
    return {pass * channel_stride_, real_ & ((1u << min(slots / kRoundSlots, 8u)) - 1)};
  }

  // What does not exist reads as zero. Nothing waits for the loads until `stage`.
  __device__ __forceinline__ void load(Raw& raw, const char* start, DType dtype, Place at) const {
    dtype == DType::kFloat32 ? load_as<DType::kFloat32>(raw, start, at)
                             : load_as<DType::kBFloat16>(raw, start, at);
  }

  static __device__ __forceinline__ void stage(Slots& to, const Raw& raw, DType dtype) {
    with_type(dtype, [&](auto piece) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        float values[kPiece];
#pragma unroll
        for (int k = 0; k < piece.kWords; ++k) piece.words[k] = raw.words[i * kPiece + k];
#pragma unroll
        for (int k = 0; k < kPiece; ++k) values[k] = piece[k];
        to.write<kPiece>(values, i * kRoundSlots);
      }
    });
  }

  __device__ __forceinline__ void store(char* start, DType dtype, const Slots& from,
                                        Place at) const {
    float values[kCount][kPiece];
#pragma unroll
    for (int i = 0; i < kCount; ++i) from.read<kPiece>(values[i], i * kRoundSlots);
    with_type(dtype, [&](auto piece) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        piece.store(address(start, at, i, piece.kElementBytes), values[i], at.exists >> i & 1);
      }
    });
  }

 private:
  // Calls body(piece), with a Vector of the type.
  template <typename Body>
  static __device__ __forceinline__ void with_type(DType dtype, Body body) {
    if (dtype == DType::kBFloat16) {
      body(Vector<DType::kBFloat16, kPiece>{});
    } else if (dtype == DType::kFloat32) {
      body(Vector<DType::kFloat32, kPiece>{});
    } else {
      body(Vector<DType::kFloat16, kPiece>{});
    }
  }

  template <typename Byte>
  __device__ __forceinline__ Byte* address(Byte* start, Place at, int piece, int bytes) const {
    return ptx::opaque(start + int64_t{at.offset} * bytes) + int64_t{offsets_[piece]} * bytes;
  }

  template <DType kType>
  __device__ __forceinline__ void load_as(Raw& raw, const char* start, Place at) const {
    Vector<kType, kPiece> piece;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      piece.load(address(start, at, i, piece.kElementBytes), at.exists >> i & 1);
#pragma unroll
      for (int k = 0; k < piece.kWords; ++k) raw.words[i * kPiece + k] = piece.words[k];
    }
  }

  int channel_stride_, shift_;
  int offsets_[kCount];  // They count elements from step 0 of the pass's first channel.
  unsigned real_;        // It has a bit for each piece that is not padding.
  int rounding_;         // It turns a number of the block's slots into one of the lane's pieces.
};

// WindowLane is a lane's share of one window, in either pass. Shared has InputStarts, and arrays of
// channels, of each warp's Slots and of each state's.
template <int kPiece, typename Shared>
struct WindowLane {
  using Place = typename Pieces<kPiece>::Place;

  const ScanArgs& args;
  const Extras& extras;
  Shared& shared;
  const Pieces<kPiece> pieces;
  const Team team;
  const Checkpoints checkpoints;
  // These start at the lane's first piece, at its vector, and at its steps of the window.
  typename Shared::Warp &moved, &slots;
  const typename Shared::State* states;
  typename Shared::Channel* channels;  // The first is the team's in the block's first pass.
  Raw raw_x = {}, raw_dt = {}, raw_z = {};

  template <typename Base>
  __device__ __forceinline__ WindowLane(const Args<Base>& args, const Block& block,
                                        const Window& window, Shared& shared)
      : args(args),
        extras(args.extras),
        shared(shared),
        pieces(args, extras, window),
        team(extras, window),
        checkpoints(args, block, window, team),
        moved(*from_slot(shared.warps + threadIdx.x / kWarpSize, pieces.first_slot())),
        slots(*from_slot(shared.warps + threadIdx.x / kWarpSize,
                         threadIdx.x % kWarpSize * kVectorSize)),
        states(from_slot(shared.states, team.lane * kVectorSize)),
        channels(ptx::pinned_shared(shared.channels + team.channel)) {}

  __device__ __forceinline__ void load_inputs(Place place) {
    pieces.load(raw_dt, shared.inputs.dt, args.dt.dtype, place);
    pieces.load(raw_x, shared.inputs.x, args.x.dtype, place);
    if (args.z.data) pieces.load(raw_z, shared.inputs.z, args.z.dtype, place);
  }

  __device__ __forceinline__ void stage_inputs() const {
    pieces.stage(moved.dt, raw_dt, args.dt.dtype);
    pieces.stage(moved.x, raw_x, args.x.dtype);
    if (args.z.data) pieces.stage(moved.z, raw_z, args.z.dtype);
  }

  // The whole block calls it, and meets at its end.
  __device__ __forceinline__ void stage_states(const Window& window) const {
#pragma unroll 1
    for (int s = 0; s < args.states; ++s) {
      stage_bc(shared.states[s].bc, args, extras, shared.inputs, window, s);
    }
    __syncthreads();
  }
};

}  // namespace ssm::cuda::selective_scan::few_states
