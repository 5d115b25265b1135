"""The scan of Mamba-3, and its prefill and step."""

import torch
from torch import zeros

from ssm_cuda import _testing
from ssm_cuda._ops.mamba3 import A_FORMS, MODES, PAIRINGS
from support import seq_idx_of, swap_inner_axes
from support.draws import TYPES
from support.registry.common import PACKED_SLOTS, draw_prefill, int_zeros, with_out
from support.registry.entries import Sample, bad_python_types, bad_types, bad_values, register

OPTIONS = ("D", "z", "dt_bias", "B_bias", "C_bias", *_testing.POOL_OF)
RECURRENCE = (
    "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor trap, Tensor rate, Tensor? D=None, "
    "Tensor? z=None, Tensor? dt_bias=None, bool dt_softplus=False, int A_form=0, float A_floor=0., "
    "Tensor? B_bias=None, Tensor? C_bias=None, Tensor? x_weight=None, Tensor? z_weight=None, "
    "Tensor? y_weight=None, int pairing=0"
)
PACKING = (
    "Tensor? initial_phase=None, Tensor? initial_state=None, Tensor? initial_B=None, "
    "Tensor? initial_x=None, Tensor? seq_idx=None, Tensor? cu_seqlens=None"
)
POOLS = "Tensor(a!) phase_state, Tensor(b!) state, Tensor(c!) B_state, Tensor(d!) x_state"


def _with_numbered_modes(args):
    return args | {name: modes.index(args[name]) for name, modes in MODES.items() if name in args}


def _draw_arguments(draw, batch, length, rows):
    """The reference holds a state for each token and rank, so longer calls get smaller states."""
    groups, ranks = draw.one_of(1, 1, 2, 3), draw.choice([None] * 5 + [4, *range(1, 9)])
    few = length * batch * (ranks or 1) > 150
    heads, states = groups * draw.size(2 if few else 5), draw.size(70 if few else 270)
    head_dim = draw.size((2**11 if few else 2**13) // max(states, 64))
    args = _testing.mamba3_scan_arguments(
        *(batch, length, heads, head_dim, states, groups),
        ranks=ranks,
        pairs=draw.one_of(states // 4, states // 2, draw.randint(0, states // 2)),
        pairing="adjacent" if states % 2 else draw.choice(PAIRINGS),
        own_rates=draw.chance(0.3),
        each_rank=draw.chance(0.3),
        A_form=draw.choice(A_FORMS),
        state_rows=rows,
        **draw.options(),
    )
    if args["A_form"] in ("direct", "log_decay"):
        args["A"] = args["A"] * draw.one_of(1, 1, 1e-3, 10, 0, -1e-3)
    else:
        args["A_floor"] = draw.one_of(0.0, 1e-4, 0.7)
    if draw.chance(0.3):
        args |= {"dt_softplus": False, "dt": (args["dt"] / 30).abs() + 0.001}
        args["dt_bias"] = args["dt_bias"].exp()
    return args


def _some_of(draw, args):
    args = draw.some_of(args, *OPTIONS)
    return {name: value for name, value in args.items() if name != "z_weight" or "z" in args}


def _draw_scan(draw):
    length = draw.size(260)
    batch, rows, packing = draw.packing(draw.size(3), length)
    args = _some_of(draw, _draw_arguments(draw, batch, length, rows))
    return args | packing | {"return_final_state": draw.chance(0.7)}


def _draw_update(draw):
    length = draw.one_of(1, 1, draw.size(8), draw.size(200))
    args = draw_prefill(draw, _draw_arguments, length)
    args = _testing.for_pool(args, draw.one_of(torch.float32, draw.dtype, draw.choice(TYPES)))
    y = args["x"]
    if "x_weight" in args and "y_weight" not in args:
        y = y[:, :, None].expand(-1, -1, args["B"].shape[2], -1, -1)
    if draw.chance(0.3):
        args["out"] = y.new_full(y.shape, torch.nan)
    if length == 1 and "cu_seqlens" not in args and draw.chance(0.8):
        args |= {k: args[k][:, 0] for k in (*_testing.MAMBA3_ACTIVATIONS, "out") if k in args}
    # Phases must stay in float32, so the recipe mixes the types itself.
    phases = args["phase_state"]
    args, draw.mixes_types = draw.retyped(_some_of(draw, args)), False
    return args | {"phase_state": phases}


def _bare(args):
    return dict.fromkeys(OPTIONS) | {"dt": args["dt"].abs(), "dt_softplus": False}


def _mixed(args):
    return {name: swap_inner_axes(args[name]) for name in ("x", "z", "B")} | {"A_floor": 0.7}


def _with_seq_idx(args):
    x = args["x"]
    return {"seq_idx": seq_idx_of(x.shape[1], [9], x.device).repeat(2, 1)}


def _with_cu_seqlens(args):
    x = args["x"]
    return {"cu_seqlens": torch.tensor([0, 1, 1, x.shape[1]], device=x.device)}


def _shared_refusals(siso, mimo):
    """The samples have batch 2, 5 tokens, H = 8, P = 4, N = 6, G = 2, K = 1 and R = 3."""
    activation = "must have shape (batch, length, H) = (2, 5, 8), got"
    names = bad_values(
        siso,
        ({"A_form": "exp"}, "A_form must be"),
        ({"pairing": "interleaved"}, "pairing must be"),
    )
    return [
        *(each._replace(reaches_the_operator=False) for each in names),
        *bad_values(
            siso,
            ({"x": zeros(2, 32)}, "x must have shape (batch, length, H, P), got (2, 32)"),
            ({"dt": zeros(2, 8, 5)}, f"dt {activation} (2, 8, 5)"),
            ({"A": zeros(8)}, f"A {activation} (8,)"),
            ({"trap": zeros(2, 5, 1)}, f"trap {activation} (2, 5, 1)"),
            ({"B": zeros(2, 5, 6)}, "B must have shape (batch, length, G, N) or (batch, length, R"),
            ({"B": zeros(2, 5, 3, 6)}, "B has 3 groups, which does not divide the 8 heads of x"),
            ({"C": zeros(2, 5, 1, 6)}, "C must have shape (batch, length, G, N) = (2, 5, 2, 6)"),
            ({"rate": zeros(2, 5, 4)}, "rate must have at most N / 2 = 3 values for a token"),
            ({"rate": zeros(2, 5, 2, 1)}, "rate must have shape (batch, length, H, K) = (2, 5, 8,"),
            ({"rate": zeros(1)}, "rate must have shape (batch, length, K) or (batch, length, H, K"),
            ({"D": zeros(8, 4)}, "D must have shape (H,) = (8,), got (8, 4)"),
            ({"z": zeros(2, 5, 8, 1)}, "z must have shape (batch, length, H, P) = (2, 5, 8, 4)"),
            ({"B_bias": zeros(8, 1, 6)}, "B_bias must have shape (H, N) = (8, 6), got (8, 1, 6)"),
            ({"y_weight": zeros(8, 1, 4)}, "x_weight, z_weight and y_weight need a B and a C with"),
            ({"A_floor": -1.0}, "A_floor must not be negative"),
            ({"A_floor": 0.1, "A_form": "direct"}, "A_floor needs an A_form of heavy_tail or soft"),
        ),
        *bad_values(siso.but(states=7), ({"pairing": "halves"}, "pairing by halves needs an even")),
        *bad_values(
            mimo,
            ({"B": zeros(2, 5, 9, 2, 6)}, "B must have from 1 to 8 ranks"),
            ({"C": zeros(2, 5, 2, 6)}, "C must have shape (batch, length, R, G, N) = (2, 5, 3, 2,"),
            ({"C_bias": zeros(8, 6)}, "C_bias must have shape (H, R, N) = (8, 3, 6), got (8, 6)"),
            ({"x_weight": zeros(3, 8, 4)}, "x_weight must have shape (H, R, P) = (8, 3, 4)"),
            ({"x_weight": None}, "a B with an axis of ranks needs x_weight"),
            ({"z_weight": None}, "with an axis of ranks, pass both z and z_weight, or neither"),
            ({"z": None}, "with an axis of ranks, pass both z and z_weight, or neither"),
        ),
        *bad_types(siso, ({"trap": int_zeros(2, 5, 8)}, "trap must be float.*, got int64")),
        *bad_python_types(siso, ({"rate": None}, "rate must be a tensor, got NoneType")),
    ]


AXES = ("batch", "length", "heads", "head_dim", "states")
SMALL = {"batch": 2, "length": 5, "heads": 8, "head_dim": 4, "states": 6, "groups": 2}
SCAN = Sample(
    _testing.mamba3_scan_arguments,
    {"batch": 2, "length": 40, "heads": 6, "head_dim": 12, "states": 8},
)
EACH_PLAN = SCAN.using(plans="chunk_scan")
TINY = EACH_PLAN.but(batch=1, length=3, heads=3, head_dim=2, states=4)

register(
    "mamba3_scan",
    schemas=[f"mamba3_scan({RECURRENCE}, {PACKING}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"],
    recipe=_draw_scan,
    outputs=_testing.MAMBA3_OUTPUTS,
    needed=["x_weight"],
    operator_arguments=_with_numbered_modes,
    samples=[
        SCAN.but(groups=3).changed("seq_idx", _with_seq_idx),
        SCAN.but(A_form="direct").changed("bare", _bare),
        SCAN.but(dtype=torch.bfloat16, ranks=2).changed("mixed", _mixed).using(inductor=True),
        SCAN.but(batch=1, state_rows=3, ranks=3, each_rank=True, own_rates=True).changed(
            "cu_seqlens", _with_cu_seqlens
        ),
    ],
    layouts=[SCAN.but(length=70, groups=2), SCAN.but(length=20, ranks=4, own_rates=True)],
    # Under vmap the samples become heads, which a shared rate's gradient would be summed over.
    gradients=[
        EACH_PLAN.but(batch=1, length=length, heads=3, head_dim=8, own_rates=True, ranks=ranks)
        for length, ranks in ((70, None), (35, 2))
    ],
    repeated=[
        EACH_PLAN.but(length=length, heads=16, head_dim=32, states=states, ranks=ranks)
        for length, states, ranks in ((300, 16, None), (70, 128, 4))
    ],
    empty=[each for R in (None, 3) for each in TINY.but(ranks=R).with_each(0, *AXES, "pairs")],
    huge=TINY.but(head_dim=1, states=2, pairs=1).with_each(
        70_000, "batch", "heads", "head_dim", "states"
    ),
    far_apart=[SCAN.but(batch=3, heads=2).using(moved=["x B rate"])],
    refusals=[
        *_shared_refusals(SCAN.but(**SMALL), SCAN.but(**SMALL, ranks=3)),
        *bad_values(
            SCAN.but(**SMALL, ranks=3),
            ({"initial_phase": zeros(2, 8, 2)}, "initial_phase must have shape (batch, H, K) = ("),
            ({"initial_state": zeros(2, 8, 6, 4)}, "initial_state must have shape (batch, H, P, N"),
            ({"initial_B": zeros(2, 8, 6)}, "initial_B must have shape (batch, R, H, N) = (2, 3,"),
            ({"initial_x": zeros(2, 32)}, "initial_x must have shape (batch, H, P) = (2, 8, 4)"),
        ),
    ],
)


def _update(batch=3, length=4, heads=4, head_dim=12, states=8, groups=2, slots=6, **options):
    """The pools have the type of the activations. With `step`, those have no axis of time."""
    tokens = None if options.pop("step", False) else length
    options |= {
        "tokens": tokens,
        "slots": slots,
        "state_dtype": options.get("dtype", torch.float32),
    }
    return _testing.mamba3_update_arguments(batch, heads, head_dim, states, groups, **options)


def _slots(args):
    slots = [4, -1, 0, 1, 2, 3, *range(5, 10)][: len(args["x"])]
    return {"state_indices": torch.tensor(slots, device=args["x"].device)}


def _packed(args):
    """The sequences are short, empty, fresh and padded."""
    lists = {
        "cu_seqlens": [0, 1, 3, 3, 3, 70, 81, 90],
        "state_indices": [8, 2, 3, 4, 0, -1, 6],
        "dst_indices": [8, 2, 1, 4, 5, -1, 6],
        "has_initial_state": [True, False, True, False, True, True, False],
    }
    return {name: torch.tensor(values, device=args["x"].device) for name, values in lists.items()}


PREFILL = Sample(_update, {})
STEP = PREFILL.but(step=True)
UPDATE = f"{POOLS}, {RECURRENCE}, {PACKED_SLOTS}"

register(
    "mamba3_update",
    schemas=[
        f"mamba3_update({UPDATE}) -> Tensor",
        f"mamba3_update.out({UPDATE}, Tensor(e!)? out=None) -> ()",
    ],
    recipe=_draw_update,
    needed=["x_weight"],
    operator_arguments=_with_numbered_modes,
    samples=[
        PREFILL,
        STEP.changed("slots", _slots).using(inductor=True),
        with_out(STEP.but(ranks=4)),
        PREFILL.but(ranks=3, each_rank=True, own_rates=True).changed("slots", _slots),
    ],
    sizes=[
        {"batch": batch, "slots": 13, "length": length}
        for batch, length in ((11, 63), (7, 64), (5, 97))
    ],
    long={"length": 20},
    layouts=[
        with_out(PREFILL.but(batch=1, length=95, slots=9, ranks=2).changed("packed", _packed)),
        with_out(STEP.but(states=32)),
        STEP.but(ranks=4, own_rates=True),
    ],
    mixed_types=[],
    empty=[
        *PREFILL.with_each(0, *AXES),
        *STEP.with_each(0, "batch", "head_dim", "states", "pairs"),
    ],
    huge=[STEP.but(batch=66000, slots=66000, heads=2, head_dim=2, states=4)],
    writing_overloads=[PREFILL, with_out(STEP)],
    refusals=[
        *_shared_refusals(PREFILL.but(**SMALL), PREFILL.but(**SMALL, ranks=3)),
        *bad_values(
            STEP,
            ({"state": zeros(6, 48, 8)}, "state must have shape (slots, H, P, N), got (6, 48, 8)"),
            ({"phase_state": zeros(5, 4, 2)}, "phase_state must have shape (slots, H, K) = (6, 4,"),
            ({"B_state": zeros(6, 1, 4, 8)}, "B_state must have shape (slots, H, N) = (6, 4, 8)"),
            ({"x_state": zeros(3, 4, 12)}, "x_state must have shape (slots, H, P) = (6, 4, 12)"),
            ({"dt": zeros(3, 1, 4)}, "dt must have shape (batch, H) = (3, 4), got (3, 1, 4)"),
            ({"out": zeros(3, 1, 4, 12)}, "out must have shape (batch, H, P) = (3, 4, 12)"),
            ({"cu_seqlens": int_zeros(2)}, "cu_seqlens needs an x of shape (1, length, H, P)"),
            ({"state_indices": int_zeros(2)}, "state_indices must have shape (batch,) = (3,)"),
        ),
        *bad_types(
            STEP,
            ({"phase_state": zeros(6, 4, 2).half()}, "phase_state must be float32.*, got float16"),
            ({"has_initial_state": int_zeros(3)}, "has_initial_state must be bool, got int64"),
        ),
    ],
)
