#include "params/hybrid.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace ssm::hybrid {
namespace {

void set_options(DecodeParams& p, const Checker& check, const double* scale,
                 const int64_t* split_length) {
  const int64_t width = std::max<int64_t>(p.q.size[2] + p.extra_width(), 1);
  p.scale = static_cast<float>(scale ? *scale : 1 / std::sqrt(width));
  if (split_length && *split_length < 1) {
    check.fail("kv_len_per_split must be at least 1, got " + std::to_string(*split_length));
  }
  p.split_length = split_length ? std::min(*split_length, std::max<int64_t>(p.length(), 1)) : 0;
}

}  // namespace

void set_probability(DropoutParams& params, double p) {
  if (!(p >= 0 && p <= 1)) {
    char text[32];
    std::snprintf(text, sizeof(text), "%g", p);
    Checker("dropout").fail(std::string("p must be from 0 to 1, got ") + text);
  }
  params.threshold = static_cast<uint64_t>(std::ceil(std::ldexp(p, 32)));
  params.scale = p < 1 ? static_cast<float>(1 / (1 - p)) : 0.0f;
}

void check(const RopeParams& p) {
  const Checker check("rope");
  const TensorView &q = p.from[0], &k = p.from[1];
  check.floating("q", q), check.floating("k", k);
  check.floating("cos", p.cos), check.floating("sin", p.sin);
  check.rank("q", q, "(B, Hq, S, D)", 4), check.rank("k", k, "(B, Hkv, S, D)", 4);
  check.shape("k", k, "(B, Hkv, S, D)", {q.size[0], k.size[1], q.size[2], q.size[3]});
  if (q.size[3] % 2 != 0) check.fail("q must have an even D, got " + std::to_string(q.size[3]));
  const char* axes = p.interleaved ? "(1 or B, S, D / 2)" : "(1 or B, S, D)";
  const int64_t rows = p.cos.size[0] == 1 ? 1 : q.size[0], width = q.size[3] >> p.interleaved;
  check.shape("cos", p.cos, axes, {rows, q.size[2], width});
  check.shape("sin", p.sin, axes, {rows, q.size[2], width});
}

void check(const MergeParams& p) {
  const Checker check("splitk_reduce");
  check.floating("attn_splitk_out", p.parts), check.floating("lse_splitk_out", p.lse);
  check.floating("attn_out", p.out);
  check.rank("attn_splitk_out", p.parts, "(B, H, splits, D)", 4);
  const int64_t* size = p.parts.size;
  check.shape("lse_splitk_out", p.lse, "(B, H, splits)", {size[0], size[1], size[2]});
  check.shape("attn_out", p.out, "(B, H, D)", {size[0], size[1], size[3]});
  check.writable("attn_out", p.out);
}

MergeParams DecodeParams::take_splits(int64_t splits, Workspace& workspace) const {
  constexpr int64_t kVector = 16;
  const int64_t batch = q.size[0], heads = q.size[1],
                padded = ceil_div(q.size[2], kVector) * kVector;
  const TensorView parts =
      workspace.take_contiguous({nullptr, DType::kFloat32, 4, {batch, heads, splits, padded}});
  return {narrow(parts, 3, 0, q.size[2]),
          workspace.take_contiguous({nullptr, DType::kFloat32, 3, {batch, heads, splits}}), out,
          lse};
}

DecodeParams grouped_decode(const Checker& check, const TensorView& q, const TensorView& k,
                            const TensorView& v, const double* scale, const int64_t* split_length) {
  check.floating("q", q), check.floating("k", k), check.floating("v", v);
  check.rank("q", q, "(B, Hq, 1, D)", 4), check.rank("k", k, "(B, Hkv, S, D)", 4);
  check.shape("q", q, "(B, Hq, 1, D)", {q.size[0], q.size[1], 1, q.size[3]});
  check.shape("k", k, "(B, Hkv, S, D)", {q.size[0], k.size[1], k.size[2], q.size[3]});
  check.shape("v", v, "(B, Hkv, S, D)", {q.size[0], k.size[1], k.size[2], q.size[3]});
  if (k.size[1] < 1 || q.size[1] % k.size[1] != 0) {
    check.fail("k has " + std::to_string(k.size[1]) + " heads, which does not divide the " +
               std::to_string(q.size[1]) + " of q");
  }
  DecodeParams p{};
  p.q = squeeze(q, 2), p.k = k, p.v = v;
  set_options(p, check, scale, split_length);
  return p;
}

DecodeParams latent_decode(const Checker& check, const TensorView& q, const TensorView& qpe,
                           const TensorView& kv, const TensorView& kpe, const double* scale,
                           const int64_t* split_length) {
  check.floating("q", q), check.floating("qpe", qpe);
  check.floating("kv", kv), check.floating("kpe", kpe);
  check.rank("q", q, "(B, H, D)", 3), check.rank("qpe", qpe, "(B, H, Dpe)", 3);
  check.rank("kv", kv, "(B, S, D)", 3);
  check.shape("qpe", qpe, "(B, H, Dpe)", {q.size[0], q.size[1], qpe.size[2]});
  check.shape("kv", kv, "(B, S, D)", {q.size[0], kv.size[1], q.size[2]});
  check.shape("kpe", kpe, "(B, S, Dpe)", {q.size[0], kv.size[1], qpe.size[2]});
  DecodeParams p{};
  p.q = q, p.qpe = qpe, p.k = p.v = unsqueeze(kv, 1), p.kpe = unsqueeze(kpe, 1);
  set_options(p, check, scale, split_length);
  return p;
}

}  // namespace ssm::hybrid
