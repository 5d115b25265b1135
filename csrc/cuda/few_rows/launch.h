// The linear layer for a few rows on the current GPU, in the form of common/plan.h.
#pragma once

#include "cuda/common/plan.h"
#include "params/few_rows.h"

namespace ssm::cuda::few_rows {

using ssm::few_rows::Params;

inline NoPlan plan(const Params&, const Device&, const NoOverrides&) { return {}; }
inline int64_t workspace_bytes(const Params&, NoPlan) { return 0; }
void run(const Params& params, NoPlan, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::few_rows
