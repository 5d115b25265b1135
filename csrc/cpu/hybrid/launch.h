// The hybrid operators on the CPU. These functions do not allocate.
#pragma once

#include "params/hybrid.h"

namespace ssm::cpu::hybrid {

using namespace ssm::hybrid;

struct Plan {
  int threads;
};

struct DecodePlan {
  int threads;
  int64_t split_length, splits;
};

Plan plan(const SwigluParams& params, int threads);
Plan plan(const SwigluBackwardParams& params, int threads);
Plan plan(const SoftmaxParams& params, int threads);
Plan plan(const SoftmaxBackwardParams& params, int threads);
Plan plan(const DropoutParams& params, int threads);
Plan plan(const RopeParams& params, int threads);
Plan plan(const MergeParams& params, int threads);
DecodePlan plan(const DecodeParams& params, int threads);

template <typename Params>
int64_t workspace_bytes(const Params&, const Plan&) {
  return 0;
}
int64_t workspace_bytes(const DecodeParams& params, const DecodePlan& plan);

void run(const SwigluParams& params, const Plan& plan, void* workspace);
void run(const SwigluBackwardParams& params, const Plan& plan, void* workspace);
void run(const SoftmaxParams& params, const Plan& plan, void* workspace);
void run(const SoftmaxBackwardParams& params, const Plan& plan, void* workspace);
void run(const DropoutParams& params, const Plan& plan, void* workspace);
void run(const RopeParams& params, const Plan& plan, void* workspace);
void run(const MergeParams& params, const Plan& plan, void* workspace);
void run(const DecodeParams& params, const DecodePlan& plan, void* workspace);

}  // namespace ssm::cpu::hybrid
