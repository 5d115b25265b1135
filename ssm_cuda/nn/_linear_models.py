"""The layers of S5 and Gamma."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import ALL_FLOATS, Checker
from .._gamma import gamma_matrix, gamma_scan, gamma_update
from .._gamma_discretization import NAMES as _GAMMA_DISCRETIZATIONS
from .._s5 import DISCRETIZATIONS as _S5_DISCRETIZATIONS
from .._s5 import s5_scan, s5_update
from ._cache import InferenceParams, Recurrent, at_least_float32


def _wide(parameter: Tensor) -> Tensor:
    return parameter.to(at_least_float32(parameter.dtype))


def _hippo_frequencies(modes: int, conj_sym: bool) -> Tensor:
    """The eigenvalues of HiPPO-LegS's normal part are -1/2 plus i times these."""
    size = 2 * modes if conj_sym else modes
    root = (torch.arange(size, dtype=torch.float64, device="cpu") + 0.5).sqrt()
    products = torch.outer(root, root)
    frequencies: Tensor = torch.linalg.eigvalsh(1j * (products.triu(1) - products.tril(-1)))
    return frequencies[size - modes :]


class _OneState(Recurrent):
    """What the two layers share."""

    def __init__(self, d_model: int, d_state: int, layer_idx: int | None) -> None:
        super().__init__(d_model, layer_idx)
        if min(d_model, d_state) < 1:
            raise self._invalid(f"d_model and d_state must be positive, got {d_model}, {d_state}")
        self.d_state = d_state

    def _state_in(self, params: InferenceParams | None, x: Tensor) -> Tensor | None:
        self._check_input(x)
        return None if params is None else self._cached_states(params, x.shape[0])[0]

    def _scan(self, scan: Any, state: Tensor | None, *args: Any, **options: Any) -> Tensor:
        """Updates the state, which is a constant to the gradient."""
        before = None if state is None else state.clone()
        y: Tensor
        y, after = scan(*args, **options, initial_state=before, return_final_state=True)
        if state is not None:
            state.copy_(after.detach())
        return y


class S5(_OneState):
    """`ssm_cuda.s5_scan` with its parameters, from `(batch, length, d_model)` to the same.

    All parameters are real: `B` and `C` have a last axis for their real and imaginary parts.

    Args:
        d_model: The features.
        d_state: The complex modes. They start at the eigenvalues of HiPPO's normal part.
        discretization, conj_sym: As in the scan.
        dt_min, dt_max: Each mode's `dt` starts log-uniform in this range.
        layer_idx: The key of this layer's state in `inference_params`.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 64,
        discretization: str = "bilinear",
        conj_sym: bool = True,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        layer_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(d_model, d_state, layer_idx)
        Checker("S5", ALL_FLOATS).mode("discretization", discretization, _S5_DISCRETIZATIONS)
        if not 0 < dt_min <= dt_max:
            raise self._invalid(f"it needs 0 < dt_min <= dt_max, got {dt_min} and {dt_max}")
        self.discretization, self.conj_sym = discretization, conj_sym
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        per_mode = torch.empty(d_state, **place)
        self.log_dt = nn.Parameter(per_mode.clone().uniform_(math.log(dt_min), math.log(dt_max)))
        self.log_damping = nn.Parameter(torch.full_like(per_mode, math.log(0.5)))
        self.frequency = nn.Parameter(per_mode.copy_(_hippo_frequencies(d_state, conj_sym)))
        self.B = nn.Parameter(torch.randn(d_state, d_model, 2, **place) / math.sqrt(2 * d_model))
        self.C = nn.Parameter(torch.randn(d_model, d_state, 2, **place) / math.sqrt(2 * d_state))
        self.D = nn.Parameter(torch.ones(d_model, **place))

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **unused: Any
    ) -> tuple[Tensor]:
        """Zeroed `(state,)`. It is complex64, or complex128 for float64."""
        wide = (dtype or self.B.dtype) in (torch.float64, torch.complex128)
        dtype = torch.complex128 if wide else torch.complex64
        return (self.B.new_zeros(batch_size, self.d_state, dtype=dtype),)

    def forward(
        self,
        x: Tensor,
        inference_params: InferenceParams | None = None,
        *,
        gaps: Tensor | None = None,
        seq_idx: Tensor | None = None,
    ) -> Tensor:
        """`gaps` `(batch, length)` are the times between irregular samples, and scale `dt`."""
        return self._run(x, self._state_in(inference_params, x), gaps, seq_idx)

    def step(
        self, x: Tensor, state: Tensor, *, gaps: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Continues with any number of tokens. Returns the output and the state, now updated."""
        self._check_input(x)
        return self._run(x, state, gaps, None), state

    def _run(
        self, x: Tensor, state: Tensor | None, gaps: Tensor | None, seq_idx: Tensor | None
    ) -> Tensor:
        dt = _wide(self.log_dt).exp()
        if gaps is not None:
            Checker("S5", ALL_FLOATS).shape("gaps", gaps, "(batch, length)", *x.shape[:2])
            dt = gaps[..., None] * dt
        A = torch.complex(-_wide(self.log_damping).exp(), _wide(self.frequency))
        B, C = (torch.view_as_complex(_wide(pairs)) for pairs in (self.B, self.C))
        system = A, B, C, self.D, None, self.discretization, self.conj_sym
        is_step = x.shape[1] == 1 and seq_idx is None and not self._needs_gradient(x, dt)
        if state is not None and is_step:
            return s5_update(state, x[:, 0], dt if gaps is None else dt[:, 0], *system)[:, None]
        return self._scan(s5_scan, state, x, dt, *system, seq_idx=seq_idx)


class Gamma(_OneState):
    """`ssm_cuda.gamma_scan` with its parameters, from `(batch, length, d_model)` to the same.

    Args:
        d_model: The features.
        d_state: The size of `A`, which starts as `ssm_cuda.gamma_matrix`.
        dt: Its starting value. Euler's steps amplify if it grows past 1; the others never do.
        discretization: As in the scan.
        learn_A: Whether `A` is a parameter, and not a buffer.
        layer_idx: The key of this layer's state in `inference_params`.
    """

    A: Tensor

    def __init__(
        self,
        d_model: int,
        d_state: int = 64,
        dt: float = 0.1,
        discretization: str = "euler",
        learn_A: bool = False,
        layer_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(d_model, d_state, layer_idx)
        Checker("Gamma", ALL_FLOATS).mode("discretization", discretization, _GAMMA_DISCRETIZATIONS)
        if not dt > 0:
            raise self._invalid(f"dt must be positive, got {dt}")
        self.discretization = discretization
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        if learn_A:
            self.A = nn.Parameter(gamma_matrix(d_state, **place))
        else:
            self.register_buffer("A", gamma_matrix(d_state, **place))
        self.log_dt = nn.Parameter(torch.full((), math.log(dt), **place))
        # Each state sums those before it, so both matrices are scaled by their number.
        self.B = nn.Parameter(torch.randn(d_state, d_model, **place) / math.sqrt(d_state * d_model))
        self.C = nn.Parameter(torch.randn(d_model, d_state, **place) / math.sqrt(d_state))
        self.D = nn.Parameter(torch.ones(d_model, **place))

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **unused: Any
    ) -> tuple[Tensor]:
        """Zeroed `(state,)`, by default in float32."""
        dtype = dtype or at_least_float32(self.B.dtype)
        return (self.B.new_zeros(batch_size, self.d_state, dtype=dtype),)

    def forward(self, x: Tensor, inference_params: InferenceParams | None = None) -> Tensor:
        return self._run(x, self._state_in(inference_params, x))

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Continues with any number of tokens. Returns the output and the state, now updated."""
        self._check_input(x)
        return self._run(x, state), state

    def _run(self, x: Tensor, state: Tensor | None) -> Tensor:
        system, kind = (
            (self.A, self.B, self.C, _wide(self.log_dt).exp(), self.D),
            self.discretization,
        )
        if state is not None and x.shape[1] == 1 and not self._needs_gradient(x):
            return gamma_update(state, x[:, 0], *system, discretization=kind)[:, None]
        return self._scan(gamma_scan, state, x, *system, discretization=kind)
