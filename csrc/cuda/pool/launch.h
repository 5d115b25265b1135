// The check of an update's rows on the current GPU. It needs no workspace.
#pragma once

#include "cuda/common/plan.h"
#include "params/pool.h"

namespace ssm::cuda::pool {

using ssm::pool::CheckRowsParams;

inline NoPlan plan(const CheckRowsParams&, const Device&, const NoOverrides&) { return {}; }
inline int64_t workspace_bytes(const CheckRowsParams&, NoPlan) { return 0; }
void run(const CheckRowsParams& params, NoPlan, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::pool
