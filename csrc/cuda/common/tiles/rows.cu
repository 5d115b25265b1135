#include <cuda.h>

#include "cuda/common/octet_tensor.cuh"
#include "cuda/common/tiles/rows.cuh"
#include "cuda/common/tiles/tile.cuh"

namespace ssm::cuda::tiles {
namespace {

constexpr int64_t kStrideLimit = int64_t{1} << 40;  // Of the copy engine, in bytes.

// Looked up at run time, so that the library loads where there is no driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault));
#else
  check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
  if (!function) throw std::runtime_error("ssm_cuda: the driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// The engine clips a box only at the end of an axis, but a sequence may end anywhere. So time is
// two axes of the same stride: one of 64 steps, which does the clipping, and one that says where
// those 64 end. A box of n steps starts at 64 - n on the first.
//
// The map's base then lies before the tensor. For a box that has no element inside the map, the
// engine reads the base, which may fault: no such box may be asked for.
void encode(Rows& rows, const TensorView& view) {
  static const auto encoder = find_encoder();
  const auto size = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[] = {size(view.size[3]), kSide, size(view.size[1] + 1), size(view.size[2]),
                              size(view.size[0])};
  const cuuint64_t strides[] = {size(rows.step_bytes), size(rows.step_bytes), size(rows.head_bytes),
                                size(rows.batch_bytes)};
  const cuuint32_t box[] = {kSide, kSide, 1, 1, 1}, dense[] = {1, 1, 1, 1, 1};
  const CUresult status =
      encoder(reinterpret_cast<CUtensorMap*>(&rows.map),
              view.dtype == DType::kFloat16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                            : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
              5, rows.data - kSide * rows.step_bytes, sizes, strides, box, dense,
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("ssm_cuda: cuTensorMapEncodeTiled failed: " + std::to_string(status));
  }
}

}  // namespace

bool has_whole_pieces(const TensorView& view) {
  const int last = view.rank - 1;
  bool whole = view.size[last] > 0 && has_whole_vectors(view);
  for (int axis = 0; axis < last; ++axis) {
    const int64_t stride = view.stride[axis] * element_bytes(view.dtype);
    whole &= view.size[axis] == 1 || (stride > 0 && stride < kStrideLimit);
  }
  return whole;
}

Rows::Rows(const TensorView& view, bool with_map) {
  if (!view.present()) return;
  // An axis of one element may come with any stride.
  const auto bytes = [&](int axis) {
    return (view.size[axis] == 1 ? view.size[3] : view.stride[axis]) * element_bytes(view.dtype);
  };
  data = static_cast<char*>(view.data);
  batch_bytes = bytes(0), step_bytes = bytes(1), head_bytes = bytes(2);
  width = static_cast<int>(view.size[3]);
  if (with_map) encode(*this, view);
}

}  // namespace ssm::cuda::tiles
