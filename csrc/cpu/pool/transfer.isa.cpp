#include "cpu/common/panel.h"
#include "cpu/common/parallel.h"
#include "cpu/common/sequences.h"
#include "cpu/pool/kernels.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

// Calls body(row, head, channel, its states, their offset in a slot).
template <typename Body>
void for_each_channel(const pool::Transfer& p, const pool::Plan& plan, Body body) {
  const int64_t* size = p.states.size;
  parallel_shares(size[0] * size[1] * size[2], plan.threads, [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t channel = i % size[2], head = i / size[2] % size[1];
      body(i / size[2] / size[1], head, channel, static_cast<float*>(p.states.data) + i * size[3],
           head * p.pool.stride[1] + channel * p.pool.stride[2]);
    }
  });
}

}  // namespace

void read_pool(const pool::ReadParams& p, const pool::Plan& plan) {
  const int64_t count = p.pool.size[3], stride = p.pool.stride[3];
  for_each_channel(p, plan, [&](int64_t row, int64_t, int64_t, float* states, int64_t offset) {
    const int64_t slot = p.routes.source(row);
    const bool exists = slot >= 0 && p.routes.resumes(row);
    for (int64_t n = 0; n < count; n += kLanes) {
      const int64_t at = slot * p.pool.stride[0] + offset + n * stride;
      const int lanes = lanes_of(count - n);
      store_lanes(exists ? load(p.pool.data, p.pool.dtype, at, stride, lanes) : Vec{}, states, n, 1,
                  lanes);
    }
  });
}

void write_pool(const pool::WriteParams& p, const pool::Plan& plan) {
  const TensorView& y = p.y;
  for_each_channel(
      p, plan, [&](int64_t row, int64_t head, int64_t channel, float* states, int64_t offset) {
        const int64_t source = p.routes.source(row);
        if (source < 0) {
          const Stretch s = stretch_of(p.cu_seqlens, row, y.size[1]);
          const int64_t at = s.batch * y.stride[0] + s.begin * y.stride[1] + head * y.stride[2];
          const Vec filler = splat(Routes::filler(source));
          Panel{y, at + channel * y.stride[3], 1, y.stride[1], 1, s.length}.store_every(0, &filler);
        } else if (const int64_t slot = p.routes.target(row, source); slot != Routes::kNone) {
          store_row(states, p.pool, slot * p.pool.stride[0] + offset, p.pool.stride[3],
                    p.pool.size[3]);
        }
      });
}

}  // namespace ssm::cpu::SSM_CPU_ISA
