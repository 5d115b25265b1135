// Gamma's step on the CPU. These functions do not allocate.
#pragma once

#include "params/gamma.h"

namespace ssm::cpu::gamma {

using ssm::gamma::UpdateParams;

int plan(const UpdateParams& params, int threads);  // The threads to use.
int64_t workspace_bytes(const UpdateParams& params, int threads);
void run(const UpdateParams& params, int threads, void* workspace);

}  // namespace ssm::cpu::gamma
