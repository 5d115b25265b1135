// What the launcher hands to the kernels of each instruction set.
#pragma once

#include "cpu/common/isa.h"
#include "cpu/hybrid/launch.h"

namespace ssm::cpu::hybrid {

inline constexpr int kTileSteps = 32;

struct DecodeBuffers {
  MergeParams splits;
  int64_t value_floats, key_floats;  // Of a row. A key has its positional features at the end.
  int64_t thread_floats;
  float* threads;  // Each has a group's queries, a tile's keys and values, and its heads' weights.

  DecodeBuffers(const DecodeParams& p, const DecodePlan& plan, Workspace& workspace)
      : splits(p.take_splits(plan.splits, workspace)),
        value_floats(in_whole_vectors(p.q.size[2])),
        key_floats(value_floats + in_whole_vectors(p.extra_width())),
        thread_floats(p.group_heads() * (key_floats + kTileSteps + kMostLanes) +
                      kTileSteps * (key_floats + value_floats)),
        threads(workspace.take<float>(plan.threads * thread_floats)) {}
};

}  // namespace ssm::cpu::hybrid

SSM_DECLARE_FOR_EACH_ISA(void hybrid_swiglu(const hybrid::SwigluParams&, int threads);)
SSM_DECLARE_FOR_EACH_ISA(void hybrid_swiglu_backward(const hybrid::SwigluBackwardParams&,
                                                     int threads);)
SSM_DECLARE_FOR_EACH_ISA(void hybrid_softmax(const hybrid::SoftmaxParams&, int threads);)
SSM_DECLARE_FOR_EACH_ISA(void hybrid_softmax_backward(const hybrid::SoftmaxBackwardParams&,
                                                      int threads);)
SSM_DECLARE_FOR_EACH_ISA(void hybrid_dropout(const hybrid::DropoutParams&, int threads);)
SSM_DECLARE_FOR_EACH_ISA(void hybrid_rope(const hybrid::RopeParams&, int threads);)
SSM_DECLARE_FOR_EACH_ISA(void hybrid_merge(const hybrid::MergeParams&, int threads);)
SSM_DECLARE_FOR_EACH_ISA(void hybrid_decode(const hybrid::DecodeParams&, const hybrid::DecodePlan&,
                                            const hybrid::DecodeBuffers&);)
