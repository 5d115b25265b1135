#pragma once

#include "cuda/state_update/launch.h"

namespace ssm::cuda::state_update {

inline constexpr int kStateTileSize = 256;  // A warp holds at most this many states of one channel.

void run_single_token(const Params& params, StreamHandle stream);
void run_few_tokens(const Params& params, StreamHandle stream);

}  // namespace ssm::cuda::state_update
