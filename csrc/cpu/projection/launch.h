// The projection of a few rows on the CPU. It needs no workspace.
#pragma once

#include "params/projection.h"

namespace ssm::cpu::projection {

using ssm::projection::Params;

int plan(const Params& params, int threads);  // The threads to use.
inline int64_t workspace_bytes(const Params&, int) { return 0; }
void run(const Params& params, int threads, void* workspace);

}  // namespace ssm::cpu::projection
