"""The C library against the torch operators. SSM_CUDA_C_LIBRARY gives its path."""

import ctypes
import os
import re
import subprocess
import threading

import pytest
import torch
from support import LAYOUTS, ROOT, assert_same_bits, each_dtype, in_layout, run_python
from support.c_api import ARGS_OF, CONSTANTS, HEADER, INVALID_ARGUMENT, OK, STRUCTS, Call
from support.plans import batch_invariance_on

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import for_pool

SLOTS = 5


def slot_mapping(device, packed=False):
    indices = {"state_indices": [3, 7, 0], "dst_indices": [1, 2, 0]}
    if packed:
        indices |= {"cu_seqlens": [0, 70, 75, 140], "has_initial_state": [True, True, False]}
    return {k: torch.tensor(v, device=device) for k, v in indices.items()} | {"pad_index": 7}


def _calls(**place):
    pool, device = {"state_rows": SLOTS, **place}, place["device"]
    step, limit = _testing.state_update_arguments, {"dt_limit": (0.01, 0.03)}
    selective, chunk = _testing.selective_scan_arguments, _testing.chunk_scan_arguments
    conv, norm = _testing.causal_conv1d_arguments, _testing.rms_norm_arguments

    def s5(discretization, conj_sym):
        args = _testing.s5_arguments(3, 20, modes=9, discretization=discretization, **place)
        return for_pool(args) | {"conj_sym": conj_sym}

    def conv_step():
        args = for_pool(conv(3, 24, 1, kept=5, **pool))
        return args | {"x": args["x"][..., 0], "activation": None} | slot_mapping(device)

    def indices(**values):
        return {name: torch.tensor(each, device=device) for name, each in values.items()}

    def with_checkpoints(args):
        checkpoints = indices(checkpoint_offsets=[33, 0, 0], checkpoint_indices=[4, 0, 0])
        return for_pool(args) | slot_mapping(device, True) | checkpoints

    def of_mamba2(make, batch=3, **options):
        return make(batch, 4, 8, 16, groups=2, slots=SLOTS, **options, **place)

    def mamba3(batch=3, **options):
        return of_mamba2(_testing.mamba3_update_arguments, batch, **options)

    drafts = indices(cu_seqlens=[0, 2, 3], num_accepted=[2, 1])
    ring = indices(ring_start=[15, 0, 3, 0, 0], ring_count=[13, 2, 0, 0, 0], cu_seqlens=[0, 2, 3])

    def without(args, *names):
        return {k: v for k, v in args.items() if k not in names}

    return {
        "state_update-mamba1": lambda: step(3, 24, 16, slots=SLOTS, **place) | limit,
        "state_update-mamba2": lambda: (
            step(3, 4, 8, 16, groups=2, slots=SLOTS, **place) | slot_mapping(device)
        ),
        "state_update-tokens": lambda: step(
            3, 4, 8, 16, tokens=2, state_dtype=torch.bfloat16, **place
        ),
        "selective_scan_update-batch": lambda: for_pool(selective(3, 24, 40, **pool)) | limit,
        "selective_scan_update-packed": lambda: with_checkpoints(
            selective(1, 24, 140, 20, 2, **pool)
        ),
        "chunk_scan_update-batch": lambda: for_pool(chunk(3, 70, 4, 8, 16, **pool), torch.float16),
        "chunk_scan_update-packed": lambda: with_checkpoints(chunk(1, 140, 4, 16, 8, 2, **pool)),
        "chunk_scan_update-empty": lambda: (
            for_pool(chunk(3, 0, 4, 8, 16, **pool)) | slot_mapping(device)
        ),
        "causal_conv1d_update-step": conv_step,
        "causal_conv1d_update-packed": lambda: with_checkpoints(conv(1, 24, 140, **pool)),
        "causal_conv1d_update-drafts": lambda: for_pool(conv(1, 24, 3, kept=4, **pool)) | drafts,
        "state_update-drafts": lambda: (
            of_mamba2(step) | drafts | indices(state_indices=[[0, 1], [4, 2]])
        ),
        "deferred_update-plain": lambda: (
            of_mamba2(_testing.deferred_update_arguments) | indices(flush=[True, False, True])
        ),
        "deferred_update-drafts": lambda: (
            without(of_mamba2(_testing.deferred_update_arguments), "positions")
            | ring
            | {"max_tokens": 2}
        ),
        "fold_ring-slots": lambda: of_mamba2(_testing.fold_ring_arguments) | slot_mapping(device),
        "mamba2_step-slots": lambda: (
            of_mamba2(_testing.mamba2_step_arguments) | slot_mapping(device) | {"eps": 0.1}
        ),
        "mamba2_step-tokens": lambda: (
            of_mamba2(_testing.mamba2_step_arguments, tokens=2) | {"eps": 1e-5}
        ),
        "mamba3_update-step": lambda: (
            mamba3(A_form="softplus") | slot_mapping(device) | {"A_floor": 0.7}
        ),
        "mamba3_update-packed": lambda: mamba3(1, tokens=140, ranks=4) | slot_mapping(device, True),
        "mamba3_update-each_rank": lambda: mamba3(
            tokens=2, ranks=3, each_rank=True, A_form="log_decay"
        ),
        "s5_update-zoh": lambda: s5("zoh", True),
        "s5_update-bilinear": lambda: s5("bilinear", False),
        "chunk_readout-short": lambda: _testing.chunk_readout_arguments(
            32, 2, 70, 4, 8, 16, **place
        ),
        "rms_norm-residual": lambda: (
            norm(2, 3, 48, **place) | {"eps": 0.1, "group_size": 16, "norm_before_gate": True}
        ),
        "rms_norm-gated": lambda: without(norm(5, 48, **place), "residual", "bias") | {"eps": 1e-5},
        "rms_norm-row": lambda: (
            without(norm(7, **place), "residual", "z") | {"weight": None, "eps": 0}
        ),
    }


CASES = list(_calls(device="cpu"))
each_case = pytest.mark.parametrize("case", CASES)


def arguments(case, device="cpu", dtype=torch.float32):
    """The operator's name, its Python arguments, and room for its results."""
    args = _calls(device=device, dtype=dtype)[case]()
    likes = {"y": "z" if "conv_state" in args else "x", "sum": "residual"}
    results = {name: args[like] for name, like in likes.items() if like in args}
    if case.endswith("each_rank"):
        results["y"] = torch.stack([args["x"]] * args["B"].shape[2], 2)
    return case.split("-")[0], args, {k: torch.full_like(v, torch.nan) for k, v in results.items()}


@pytest.fixture(scope="module")
def library():
    if not (path := os.environ.get("SSM_CUDA_C_LIBRARY")):
        pytest.skip("SSM_CUDA_C_LIBRARY does not name the C library")
    loaded = ctypes.CDLL(path)
    loaded.ssm_cuda_last_error.restype = loaded.ssm_cuda_version.restype = ctypes.c_char_p
    return loaded


@pytest.fixture
def place(library, device):
    if device == "cuda" and not library.ssm_cuda_has_cuda():
        pytest.skip("the C library has no CUDA kernels")
    return device


def make_call(library, case, device="cpu", **changes):
    name, args, results = arguments(case, device)
    return Call(library, name, args | results | changes), args | results


def test_every_operator_has_a_case():
    assert {case.split("-")[0] for case in CASES} == set(ARGS_OF) and len(ARGS_OF) == 11


@each_case
@each_dtype
@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS)
def test_same_results_as_torch(case, layout, dtype, library, place):
    name, args, results = arguments(case, place, dtype)
    own = in_layout(arguments(case, place, dtype)[1] | results, layout)
    call = Call(library, name, own)
    assert call.run(call.workspace_bytes()) == (OK, "")
    given = getattr(ssm_cuda, name)(**args)
    given = given if isinstance(given, tuple) else [] if given is None else [given]
    expected = dict(zip(results, given, strict=True))
    for key, value in (expected | {k: args[k] for k in args.keys() & _testing.POOLS}).items():
        if layout == "contiguous":
            assert torch.equal(own[key], value), key
        assert _testing.named_error(key, own[key], value) <= _testing.bound(key, value, dtype), key


@each_case
def test_workspace(case, library, place):
    call, tensors = make_call(library, case, place)
    needed, before = (
        call.workspace_bytes(),
        {k: v.clone() for k, v in tensors.items() if k in _testing.POOLS},
    )
    if needed:
        message = f"{call.name}: the workspace must have {needed} bytes, got {needed - 1}"
        assert call.run(needed - 1) == (CONSTANTS["WORKSPACE_TOO_SMALL"], message)
        assert "y" not in tensors or tensors["y"].isnan().all()
        assert all(tensors[name].equal(pool) for name, pool in before.items())
    for tensor in call.tensors.values():
        tensor.data = None
    assert call.workspace_bytes() == needed


@each_case
def test_every_tensor_is_checked(case, library):
    name, args, results = arguments(case)
    for key, value in (args | results).items():
        if not torch.is_tensor(value):
            continue
        other_kind = torch.int32 if _testing.is_floating(value) else torch.float32
        for wrong in (value.new_zeros(2, 2, 2, 2, 2), torch.zeros_like(value, dtype=other_kind)):
            status, message = Call(library, name, args | results | {key: wrong}).run(2**22)
            assert status == INVALID_ARGUMENT and message.startswith(f"{name}: "), (key, message)
    if results:
        status, message = Call(library, name, args | results | {"y": results["y"].half()}).run(
            2**22
        )
        assert status == INVALID_ARGUMENT and re.match(
            f"{name}: y must be float32.*float16", message
        )


@pytest.mark.parametrize(
    ("case", "key", "spoil"),
    [
        ("state_update-mamba2", "B", lambda t: t.repeat(1, 2, 1)[:, :3]),
        ("state_update-mamba2", "dst_indices", lambda t: t * 0),
        ("state_update-mamba1", "dt_limit", lambda limit: limit[::-1]),
        ("selective_scan_update-packed", "cu_seqlens", lambda t: t + 1),
        ("selective_scan_update-batch", "state", lambda t: t[:1].expand_as(t)),
        ("chunk_scan_update-packed", "state_indices", lambda t: t + 9),
        ("causal_conv1d_update-packed", "cu_seqlens", lambda t: t.flip(0)),
        ("causal_conv1d_update-step", "state_indices", lambda t: t - 4),
        ("mamba3_update-step", "A_floor", lambda floor: -floor),
        ("mamba3_update-packed", "B_state", lambda t: t[:, 0]),
        ("mamba3_update-packed", "state_indices", lambda t: t + 9),
        ("s5_update-zoh", "C", lambda t: t.T),
        ("chunk_readout-short", "states", lambda t: t[:, :2]),
        ("rms_norm-residual", "group_size", lambda size: 5),
        ("rms_norm-residual", "z", lambda t: t[0]),
    ],
)
def test_same_message_as_torch(case, key, spoil, library):
    name, args, results = arguments(case)
    args[key] = spoil(args[key])
    with pytest.raises(ValueError) as error:
        getattr(ssm_cuda, name)(**args)
    assert Call(library, name, args | results).run(2**22) == (INVALID_ARGUMENT, str(error.value))


@each_case
def test_malformed_tensors(case, library):
    for key, sound in make_call(library, case)[1].items():
        if not torch.is_tensor(sound) or sound.numel() == 0:
            continue
        faults = {
            "struct_size": [0, 8, 2**40],
            "dtype": [-1, 7, 99],
            "rank": [-1, 6, 2**30],
            "data": [None, *[sound.data_ptr() + 1] * (sound.element_size() > 1)],
            "sizes": [None, [-1] * 5, [2**62] * 5],
            "strides": [[-1] * 5, [2**62] * 5],
        }
        call, _ = make_call(library, case)
        for field, values in faults.items():
            before = getattr(call.tensors[key], field)
            for value in values:
                setattr(
                    call.tensors[key],
                    field,
                    call.array(value) if isinstance(value, list) else value,
                )
                status, message = call.run()
                assert status == INVALID_ARGUMENT and re.search(rf"\b{key}\b", message), (
                    field,
                    value,
                )
            setattr(call.tensors[key], field, before)


@each_case
def test_missing_arguments(case, library):
    optional = {"D", "z", "dt_bias", "deltaA", "bias", "residual", *slot_mapping("cpu", True)}
    optional |= {"checkpoint_offsets", "checkpoint_indices", "num_accepted", "conv_bias"}
    optional |= {"norm_weight", "positions", "flush", "ring_start", "ring_count", "start"}
    optional |= {"B_bias", "C_bias", "x_weight", "z_weight", "y_weight"}
    for key in make_call(library, case)[0].tensors.keys() - optional:
        call, _ = make_call(library, case)
        setattr(call.args, key, None)
        expected = (INVALID_ARGUMENT, f"{call.name}: {key} must not be NULL")
        assert call.run(2**22) == (
            (OK, "") if (call.name, key) == ("rms_norm", "weight") else expected
        )
    context, args = ctypes.byref(call.context), ctypes.byref(make_call(library, case)[0].args)
    run, measure = (getattr(library, f"ssm_cuda_{call.name}{end}") for end in ("", "_workspace"))
    assert run(None, args) == run(context, None) == measure(context, args, None) == INVALID_ARGUMENT


def test_null_strides_mean_contiguous(library):
    call, tensors = make_call(library, "rms_norm-gated")
    for tensor in call.tensors.values():
        tensor.strides = None
    assert call.run(call.workspace_bytes()) == (OK, "")
    assert torch.equal(tensors.pop("y"), ssm_cuda.rms_norm(**tensors))


def test_contexts(library):
    call, _ = make_call(library, "state_update-mamba1")
    call.context.threads = 0
    assert call.run(call.workspace_bytes()) == (OK, "")
    call.context.threads = -1
    assert call.run() == (INVALID_ARGUMENT, "state_update: threads must not be negative, got -1")
    call.context.threads, call.context.device = 1, 2
    assert call.run()[0] == INVALID_ARGUMENT
    if not torch.cuda.is_available():
        call.context.device = CONSTANTS["DEVICE_CUDA"]
        status, message = call.run(2**20)
        assert status == CONSTANTS["FAILED" if library.ssm_cuda_has_cuda() else "UNSUPPORTED"]
        assert "CUDA" in message


@pytest.mark.parametrize("name", CASES)
def test_more_threads_than_processors(name, library):
    call, _ = make_call(library, name)
    call.context.threads = os.cpu_count()
    enough = call.workspace_bytes()
    call.context.threads = 2**31 - 1
    assert call.workspace_bytes() == enough and call.run(enough) == (OK, "")


@pytest.mark.parametrize(
    ("scan", "sizes"),
    [("selective_scan", {"dim": 96}), ("chunk_scan", {"heads": 2, "head_dim": 64})],
)
def test_batch_invariant_context(scan, sizes, library, place):
    """A GPU would otherwise split these rows, and at other steps alone than in the batch."""
    name, length = f"{scan}_update", 8192
    shape = {"length": length, "states": 16, **sizes}
    assert _testing.cuda_plan(scan, batch=1, **shape).splits > 1
    args = for_pool(getattr(_testing, f"{scan}_arguments")(3, **shape, device=place))

    def of_rows(rows):
        names = args.keys() & {*_testing.ACTIVATIONS, "state"}
        return args | {key: args[key][rows].clone() for key in names}

    def run(own):
        y = torch.full_like(own["x"], torch.nan)
        call = Call(library, name, own | {"y": y})
        call.context.batch_invariant = 1
        assert call.run(call.workspace_bytes()) == (OK, "")
        return {"y": y, "state": own["state"]}

    alone, for_torch = run(of_rows(slice(1, 2))), of_rows(slice(1, 2))
    assert_same_bits(alone, {key: each[1:2] for key, each in run(of_rows(slice(3))).items()})
    with batch_invariance_on(place):
        y = getattr(ssm_cuda, name)(**for_torch)
    assert_same_bits(alone, {"y": y, "state": for_torch["state"]})


def test_structs_from_a_later_header(library):
    call, _ = make_call(library, "state_update-mamba1")

    class Later(ctypes.Structure):
        _fields_ = (("known", STRUCTS["scan_args"]), ("added", ctypes.c_int64))

    call.args = Later(call.args)
    call.args.known.struct_size = ctypes.sizeof(Later)
    assert call.run(call.workspace_bytes()) == (OK, "")
    call.args.added = 1
    assert call.run(2**20)[0] == CONSTANTS["UNSUPPORTED"]


@pytest.mark.parametrize("case", ["state_update-mamba2", "causal_conv1d_update-step"])
def test_structs_from_the_first_header(case, library):
    """What follows such a struct in memory is not its own."""
    call, tensors = make_call(library, case)
    for struct, first_new in ((call.args, "checkpoint_offsets"), (call.context, "batch_invariant")):
        struct.struct_size = getattr(type(struct), first_new).offset
        setattr(struct, first_new, 1)
    assert call.run(call.workspace_bytes()) == (OK, "")
    assert torch.equal(tensors["y"], getattr(ssm_cuda, call.name)(**arguments(case)[1]))


@pytest.mark.parametrize(
    ("case", "field"),
    [
        ("state_update-mamba2", "has_initial_state"),
        ("state_update-mamba2", "checkpoint_offsets"),
        ("chunk_scan_update-batch", "num_accepted"),
    ],
)
def test_a_field_of_another_operator_is_refused(case, field, library):
    status, message = make_call(library, case, **{field: torch.ones(3).int()})[0].run(2**22)
    assert status == INVALID_ARGUMENT and re.search(f"{field}.* must be NULL", message)


def test_released_layouts_stay():
    """A struct may only grow at its end, and has no padding, where old programs leave garbage."""
    released = {
        "tensor": "data dtype rank sizes strides",
        "context": "device threads stream workspace workspace_bytes",
        "scan_args": "state y x dt A B C D z dt_bias dt_softplus dt_limit state_indices "
        "dst_indices pad_index cu_seqlens has_initial_state",
        "conv_args": "state y x weight bias activation state_indices dst_indices pad_index "
        "cu_seqlens has_initial_state",
        "s5_args": "state y x dt A B C D deltaA discretization conj_sym",
        "readout_args": "y x states C dA_cumsum D",
        "norm_args": "y sum x weight bias z residual eps norm_before_gate group_size",
    }
    for name, struct in STRUCTS.items():
        fields, kinds = zip(*struct._fields_, strict=True)
        assert " ".join(fields).startswith(f"struct_size {released.get(name, '')}")
        assert ctypes.sizeof(struct) == sum(map(ctypes.sizeof, kinds))


def test_each_thread_has_its_own_message(library):
    call, seen = make_call(library, "s5_update-zoh", discretization=3)[0], []
    message = call.run()[1]
    other = make_call(library, "rms_norm-row")[0]
    thread = threading.Thread(target=lambda: seen.append(other.run(other.workspace_bytes())))
    thread.start(), thread.join()
    assert seen == [(OK, "")] and library.ssm_cuda_last_error().decode() == message != ""


def test_exports_and_dependencies(library):
    def output(*command):
        return subprocess.run([*command, library._name], capture_output=True, text=True).stdout

    exported = {line.split()[-1] for line in output("nm", "-D", "--defined-only").splitlines()}
    assert exported == set(re.findall(r"(ssm_cuda_\w+)\(", HEADER))
    needed = re.findall(r"NEEDED.*\[(.+)\]", output("readelf", "-d"))
    assert needed and not [name for name in needed if re.search("torch|python|cuda", name)]
    assert library.ssm_cuda_version().decode() == ssm_cuda.__version__


def test_in_a_captured_graph(library, cuda):
    name, args, results = arguments("chunk_scan_update-packed", cuda, torch.bfloat16)
    expected, graph = (
        arguments("chunk_scan_update-packed", cuda, torch.bfloat16)[1],
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        call = Call(library, name, args | results)
        workspace = torch.empty(call.workspace_bytes(), dtype=torch.uint8, device=cuda)
        call.context.workspace, call.context.workspace_bytes = workspace.data_ptr(), len(workspace)
        assert call.invoke(name) == (OK, "")
    for _ in range(2):
        graph.replay()
        assert torch.equal(results["y"], ssm_cuda.chunk_scan_update(**expected))


@each_case
def test_result_must_not_share_memory_with_an_input(case, library):
    call, given = make_call(library, case)
    if "y" not in given or given["y"].numel() == 0:
        pytest.skip("it has no result that could share memory")
    workspace_bytes = call.workspace_bytes()
    # In the memory of x, a larger y would reach into whichever argument the allocator put next.
    size = max(given[name].untyped_storage().nbytes() for name in ("x", "y"))
    shared = torch.zeros(size, dtype=torch.uint8)
    call.tensors["y"].data = call.tensors["x"].data = shared.data_ptr()
    message = f"{call.name}: y is written, so it must not share memory with x"
    assert call.run(workspace_bytes) == (INVALID_ARGUMENT, message)


OLD_DRIVER = "int cuDriverGetVersion(int* version) { *version = 11080; return 0; }"
CALL_ON_A_GPU = """
import ctypes, os, sys
sys.path[:0] = sys.argv[1:]
from test_c_api import CONSTANTS, make_call
library = ctypes.CDLL(os.environ["SSM_CUDA_C_LIBRARY"])
library.ssm_cuda_last_error.restype = ctypes.c_char_p
call, _ = make_call(library, "chunk_scan_update-batch")
call.context.device = CONSTANTS["DEVICE_CUDA"]
print(call.run(2**20)[1])
"""


def test_driver_that_is_older_than_the_build(library, tmp_path):
    """A library with one function stands in for the driver."""
    if not library.ssm_cuda_has_cuda() or torch.version.cuda:
        pytest.skip("it needs the CUDA kernels, and a torch that does not load the driver")
    compile_it = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile_it, input=OLD_DRIVER, text=True, check=True)
    folders = ROOT / "tests", ROOT / "tests/c_api"
    result = run_python("-c", CALL_ON_A_GPU, *folders, cwd=ROOT, LD_LIBRARY_PATH=str(tmp_path))
    advice = r"built with CUDA 1\d\.\d+, but the NVIDIA driver here is for CUDA 11\.8\. Update"
    assert re.search(advice, result.stdout), result.stdout + result.stderr
