#pragma once

#include "cpu/common/isa.h"
#include "cpu/projection/launch.h"

SSM_DECLARE_FOR_EACH_ISA(void project(const projection::Params&, int threads);)
