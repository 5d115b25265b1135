#pragma once
#include <stdexcept>

#include "params/mamba3.h"

namespace ssm::cpu::mamba3 {
struct Plan {};
inline Plan plan(const ssm::mamba3::ForwardParams&, int) { return {}; }
inline Plan plan(const ssm::mamba3::BackwardParams&, int) { return {}; }
inline Plan plan(const ssm::mamba3::UpdateParams&, int) { return {}; }
template <typename Params>
int64_t workspace_bytes(const Params&, const Plan&) { return 0; }
template <typename Params>
void run(const Params&, const Plan&, void*) { throw std::logic_error("no Mamba-3 kernel yet"); }
}  // namespace ssm::cpu::mamba3
