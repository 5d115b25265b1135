// A pool's transfers on the CPU. They need no workspace.
#pragma once

#include "params/pool.h"

namespace ssm::cpu::pool {

using ssm::pool::ReadParams;
using ssm::pool::Transfer;
using ssm::pool::WriteParams;

struct Plan {
  int threads;
};

Plan plan(const Transfer& params, int threads);
inline int64_t workspace_bytes(const Transfer&, const Plan&) { return 0; }
void run(const ReadParams& params, const Plan& plan, void* workspace);
void run(const WriteParams& params, const Plan& plan, void* workspace);

}  // namespace ssm::cpu::pool
