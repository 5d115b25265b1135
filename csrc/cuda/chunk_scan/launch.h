// The chunk scan and its two stages on a GPU. Params is any of the structs in params/chunk_scan.h
// and params/chunk_stages.h, or ChunkScanUpdate. Mamba-3's scan runs on the same kernels.
#pragma once

#include "cuda/chunk_scan/plan.h"
#include "params/chunk_stages.h"
#include "params/mamba3.h"
#include "params/scan_update.h"

namespace ssm::cuda::chunk_scan {

template <typename Params, typename = IfOneOf<Params, ssm::chunk_scan::ForwardParams,
                                              ssm::chunk_scan::BackwardParams, ChunkScanUpdate>>
Plan plan(const Params& params, const Device& device, const Overrides& overrides);

template <typename Params>
int64_t workspace_bytes(const Params& params, const Plan& plan);

template <typename Params>
void run(const Params& params, const Plan& plan, void* workspace, StreamHandle stream);

Plan plan(const ssm::mamba3::ForwardParams&, const Device&, const Overrides&);
Plan plan(const ssm::mamba3::BackwardParams&, const Device&, const Overrides&);
int64_t workspace_bytes(const ssm::mamba3::ForwardParams&, const Plan&);
int64_t workspace_bytes(const ssm::mamba3::BackwardParams&, const Plan&);
void run(const ssm::mamba3::ForwardParams&, const Plan&, void* workspace, StreamHandle);
void run(const ssm::mamba3::BackwardParams&, const Plan&, void* workspace, StreamHandle);

}  // namespace ssm::cuda::chunk_scan
