#pragma once

#include "cpu/common/isa.h"
#include "cpu/pool/launch.h"

SSM_DECLARE_FOR_EACH_ISA(void read_pool(const pool::ReadParams&, const pool::Plan&);
                         void write_pool(const pool::WriteParams&, const pool::Plan&);)
