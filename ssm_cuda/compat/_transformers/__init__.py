"""Puts transformers' models on ssm_cuda's operators.

- `patch` installs and removes the replacements that `families` finds, with the help of
  `inspection` and `wrapping`.
- `models` runs around a whole model. With `layout` it settles the packing and the padding of the
  call, which `packing` reads from the arguments. `unpacking` gives each sequence a row of its own
  where a model cannot keep them apart.
- `mixers` runs around each mixer, and tells the kernels through `context` what transformers does
  not pass down. Where `plans` knows the mixer, `steps` runs a decoding step as one fused operator,
  and `training` does the same for a training step.
- `convolution`, `scans`, `delta_rule`, `norms` and `linear` stand in for transformers' own code.
"""

from .patch import Patch, patch_transformers

__all__ = ["Patch", "patch_transformers"]
