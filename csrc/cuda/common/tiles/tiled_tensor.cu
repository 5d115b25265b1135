#include "cuda/common/driver.cuh"
#include "cuda/common/tiles/tile.cuh"
#include "cuda/common/tiles/tiled_tensor.cuh"

namespace ssm::cuda::tiles {
namespace {

constexpr int64_t kStrideLimit = int64_t{1} << 40;  // TMA's strides in bytes must be smaller.

struct Axis {
  int64_t size, bytes;
};

CUtensorMapDataType map_type(DType dtype) {
  switch (dtype) {
    case DType::kFloat16: return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case DType::kBFloat16: return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case DType::kFloat32: return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    default: throw std::logic_error("ssm_cuda: TMA tiles must have a floating-point type");
  }
}

// Encodes a tensor map whose first axis is contiguous. A box has one row of the swizzle along
// that axis, and 64 elements along the second.
void encode(ptx::TensorMap& map, DType dtype, char* base, const Axis (&axes)[5], bool time_major) {
  static const auto encoder =
      driver_function<decltype(&cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled", 12000);
  if (!encoder) throw std::runtime_error("ssm_cuda: the driver has no cuTensorMapEncodeTiled");
  cuuint64_t sizes[5], strides[5];
  for (int i = 0; i < 5; ++i) {
    sizes[i] = axes[i].size;
    strides[i] = axes[i].bytes;
  }
  const auto row = static_cast<cuuint32_t>(kSwizzleBytes / element_bytes(dtype));
  const cuuint32_t box[] = {row, kTileSize, 1, 1, 1};
  const cuuint32_t dense[] = {1, 1, 1, 1, 1};
  const CUresult status =
      encoder(reinterpret_cast<CUtensorMap*>(&map), map_type(dtype), 5, base, sizes, strides + 1,
              box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              time_major ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("ssm_cuda: cuTensorMapEncodeTiled failed: " + std::to_string(status));
  }
}

}  // namespace

bool is_tileable(const TensorView& view) {
  const int last = view.rank - 1;
  bool whole = view.size[last] > 0 && is_aligned(view, RowLength::kWholeAccesses);
  for (int axis = 0; axis < last; ++axis) {
    const int64_t stride = view.stride[axis] * element_bytes(view.dtype);
    whole &= view.size[axis] == 1 || (stride > 0 && stride < kStrideLimit);
  }
  return whole;
}

TiledTensor::TiledTensor(const TensorView& view, bool with_map, bool time_major) {
  if (!view.present()) return;
  // An axis of one element may come with any stride.
  const auto axis = [&](int i) {
    const int64_t stride = view.size[i] == 1 ? view.size[time_major ? 1 : 3] : view.stride[i];
    return Axis{view.size[i], stride * element_bytes(view.dtype)};
  };
  const Axis batch = axis(0), time = axis(1), heads = axis(2), columns = axis(3);
  data = static_cast<char*>(view.data);
  batch_bytes = batch.bytes;
  step_bytes = time.bytes;
  head_bytes = heads.bytes;
  width = static_cast<int>(columns.size);
  dtype = view.dtype;
  if (!with_map) return;
  if (time_major) {
    encode(map, view.dtype, data, {time, columns, heads, batch, {1, kAccessBytes}}, true);
    return;
  }
  // TMA clips a box only at the end of an axis, but a sequence may end anywhere. So time is two
  // axes of the same stride: one of 64 steps, which does the clipping, and one that says where
  // those 64 end. A box of n steps starts at 64 - n on the first.
  //
  // The map's base then lies before the tensor. For a box that has no element inside the map, TMA
  // reads the base, which may fault. No kernel may ask for such a box.
  encode(map, view.dtype, data - kTileSize * step_bytes,
         {columns, {kTileSize, step_bytes}, {time.size + 1, step_bytes}, heads, batch}, false);
}

}  // namespace ssm::cuda::tiles
