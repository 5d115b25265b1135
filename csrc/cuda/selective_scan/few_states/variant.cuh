// What the scans for few states are compiled for.
//
// With one state a step is so little work that testing the call's types and options in every pass
// would be a fifth of it. VMamba's call therefore has kernels in which they are constants.
#pragma once

#include "cuda/selective_scan/few_states/args.cuh"
#include "cuda/selective_scan/plan.h"

namespace ssm::cuda::selective_scan::few_states {

// An access to global memory moves kAccessSteps steps: a quad where the rows are aligned to that,
// and otherwise one. If kType is a type, the variant is for simple calls whose x has it.
template <int kAccessSteps, DType kType = DType::kOther>
struct CallVariant {
  static constexpr int kAccess = kAccessSteps;
  static constexpr bool kIsSimple = kType != DType::kOther;

  static __device__ __forceinline__ int states(const ScanArgs& args) {
    return kIsSimple ? 1 : args.states;
  }
  static __device__ __forceinline__ bool is_gated(const ScanArgs& args) {
    return !kIsSimple && args.z.data;
  }
  static __device__ __forceinline__ bool gives_y(const BackwardArgs& args) {
    return !kIsSimple && args.y.data;
  }
  static __device__ __forceinline__ bool is_reversed(const ScanArgs& args) {
    return !kIsSimple && kAccess == 1 && args.reverse;
  }
  static __device__ __forceinline__ DtTransform dt_transform(const ScanArgs& args) {
    return kIsSimple ? DtTransform{/*softplus=*/true} : args.dt_transform;
  }

  // This is for x, dt and their gradients.
  static __device__ __forceinline__ DType input_type(const TiledView& view) {
    return kIsSimple ? kType : view.dtype;
  }

  // This is for y and its gradient.
  static __device__ __forceinline__ DType output_type(const TiledView& view) {
    return !kIsSimple ? view.dtype : view.dtype == DType::kFloat32 ? DType::kFloat32 : kType;
  }
};

// A simple call has one state, no gate, the forward order and softplus alone. `inputs` have x's
// type, and `output` has that or float32.
inline bool is_simple(const ScanArgs& args, std::initializer_list<const TiledView*> inputs,
                      const TiledView& output) {
  const auto is_like_x = [&](const TiledView* view) {
    return !view->data || view->dtype == args.x.dtype;
  };
  return args.states == 1 && !args.z.data && !args.reverse && args.dt_transform.softplus &&
         !args.dt_transform.clamp && std::all_of(inputs.begin(), inputs.end(), is_like_x) &&
         (is_like_x(&output) || output.dtype == DType::kFloat32);
}

inline bool is_simple(const ForwardArgs& args) { return is_simple(args, {&args.dt}, args.y); }

inline bool is_simple(const BackwardArgs& args) {
  return !args.y.data && is_simple(args, {&args.dt, &args.grad_x, &args.grad_dt}, args.grad_y);
}

// Launches kernel_of(variant) for the CallVariant that suits the call. Shared ends with an array
// over the states, of which only those that exist take memory.
template <typename Shared, typename Base, typename KernelOf>
void launch_variant(KernelOf kernel_of, const Base& scan, const Extras& extras,
                    StreamHandle stream) {
  static_assert(sizeof(Shared) <= kBlockSharedBytes);
  const int bytes = sizeof(Shared) - (kMaxStates - scan.states) * sizeof(typename Shared::State);
  const auto launch_for = [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    launch(extras.has_quads ? kernel_of(CallVariant<kQuad, kType>{})
                            : kernel_of(CallVariant<1, kType>{}),
           {scan.blocks(extras.block_channels, 1), kThreads, bytes}, stream,
           Args<Base>{scan, extras});
  };
  if (is_simple(scan)) return with_float_type(scan.x.dtype, launch_for);
  launch_for(std::integral_constant<DType, DType::kOther>{});
}

}  // namespace ssm::cuda::selective_scan::few_states
