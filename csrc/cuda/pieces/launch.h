// The crossing of pieces on the current GPU. It needs no workspace, and does not synchronise.
#pragma once

#include "cuda/common/device.h"
#include "params/pieces.h"

namespace ssm::cuda::pieces {

using ssm::pieces::Params;

inline int64_t workspace_bytes(const Params&) { return 0; }
void run(const Params& params, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::pieces
