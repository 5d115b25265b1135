// The hybrid operators on the current GPU. These functions neither allocate nor synchronise.
#pragma once

#include "cuda/common/device.h"
#include "params/hybrid.h"

namespace ssm::cuda::hybrid {

using namespace ssm::hybrid;

inline int64_t workspace_bytes(const SwigluParams&) { return 0; }
inline int64_t workspace_bytes(const SwigluBackwardParams&) { return 0; }
inline int64_t workspace_bytes(const SoftmaxParams&) { return 0; }
inline int64_t workspace_bytes(const SoftmaxBackwardParams&) { return 0; }
inline int64_t workspace_bytes(const DropoutParams&) { return 0; }
inline int64_t workspace_bytes(const RopeParams&) { return 0; }
inline int64_t workspace_bytes(const MergeParams&) { return 0; }
int64_t workspace_bytes(const DecodeParams& params);

void run(const SwigluParams& params, void* workspace, StreamHandle stream);
void run(const SwigluBackwardParams& params, void* workspace, StreamHandle stream);
void run(const SoftmaxParams& params, void* workspace, StreamHandle stream);
void run(const SoftmaxBackwardParams& params, void* workspace, StreamHandle stream);
void run(const DropoutParams& params, void* workspace, StreamHandle stream);
void run(const RopeParams& params, void* workspace, StreamHandle stream);
void run(const MergeParams& params, void* workspace, StreamHandle stream);
void run(const DecodeParams& params, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::hybrid
