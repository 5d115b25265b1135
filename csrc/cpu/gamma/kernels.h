// What the launcher hands to the kernels of each instruction set.
#pragma once

#include "cpu/common/isa.h"
#include "cpu/gamma/launch.h"

SSM_DECLARE_FOR_EACH_ISA(void gamma_update(const gamma::UpdateParams&, const TensorView& next,
                                           int threads);)
