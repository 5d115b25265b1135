#pragma once

#include "cpu/chunk_scan/mamba3/tokens.h"

namespace ssm::cpu::SSM_CPU_ISA::turning {

// Makes the gradients that the tasks have left in parts, adding those up in a fixed order.
void reduce_gradients(const mamba3::BackwardParams& params, const mamba3::Plan& plan,
                      const mamba3::Buffers& buffers);

}  // namespace ssm::cpu::SSM_CPU_ISA::turning
