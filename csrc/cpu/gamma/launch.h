// Gamma on the CPU. These functions do not allocate.
#pragma once

#include "params/gamma.h"

namespace ssm::cpu::gamma {

using ssm::gamma::RecurrenceParams;
using ssm::gamma::UpdateParams;

// The threads to use.
inline int plan(const RecurrenceParams&, int threads) { return threads; }
int plan(const UpdateParams& params, int threads);

int64_t workspace_bytes(const RecurrenceParams& params, int threads);
int64_t workspace_bytes(const UpdateParams& params, int threads);

void run(const RecurrenceParams& params, int threads, void* workspace);
void run(const UpdateParams& params, int threads, void* workspace);

}  // namespace ssm::cpu::gamma
