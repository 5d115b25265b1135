"""Calls the C library through ctypes, with structs that are read from its header."""

import ctypes
import re

import torch

from support import ROOT

HEADER = re.sub(r"/\*.*?\*/", "", (ROOT / "csrc/capi/ssm_cuda.h").read_text(), flags=re.DOTALL)
CONSTANTS = {name: int(value) for name, value in re.findall(r"SSM_CUDA_(\w+) = (\d+)", HEADER)}
OK, INVALID_ARGUMENT = CONSTANTS["OK"], CONSTANTS["INVALID_ARGUMENT"]
_SCALARS = {
    "size_t": ctypes.c_size_t,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "double": ctypes.c_double,
}


def _struct(name, body):
    fields = []
    for kind, names in re.findall(r"(?:const )?(\w+)([^;]+);", body):
        pointer = "*" in names
        fields += [
            (n, ctypes.c_void_p if pointer else _SCALARS[kind]) for n in re.findall(r"\w+", names)
        ]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


STRUCTS = {
    name: _struct(name, body)
    for name, body in re.findall(r"typedef struct ssm_cuda_(\w+) \{(.*?)\}", HEADER, re.DOTALL)
}
ARGS_OF = dict(
    re.findall(
        r"ssm_cuda_(\w+)\(\s*const ssm_cuda_context\* context,\s*const ssm_cuda_(\w+)\* args\)",
        HEADER,
    )
)


def new(struct, **fields):
    return STRUCTS[struct](ctypes.sizeof(STRUCTS[struct]), **fields)


class Call:
    """Its structs may be changed before it runs."""

    def __init__(self, library, name, arguments):
        self.library, self.name, self.kept, self.tensors = library, name, [arguments], {}
        self.device = arguments.get("x", arguments.get("state")).device
        known = {field for field, _ in STRUCTS[ARGS_OF[name]]._fields_}
        assert arguments.keys() <= known
        fields = {k: self._field(k, v) for k, v in arguments.items() if v is not None}
        self.args = new(ARGS_OF[name], **fields)
        self.context = new("context", threads=torch.get_num_threads())
        if self.device.type == "cuda":
            self.context.device = CONSTANTS["DEVICE_CUDA"]
            self.context.stream = torch.cuda.current_stream().cuda_stream

    def array(self, values, kind=ctypes.c_int64):
        self.kept.append((kind * len(values))(*values))
        return ctypes.addressof(self.kept[-1])

    def _field(self, name, value):
        if torch.is_tensor(value):
            self.tensors[name] = new(
                "tensor", data=value.data_ptr(), rank=value.dim(),
                dtype=CONSTANTS[str(value.dtype).removeprefix("torch.").upper()],
                sizes=self.array(value.shape), strides=self.array(value.stride()),
            )  # fmt: skip
            return ctypes.addressof(self.tensors[name])
        if name == "dt_limit":
            return self.array(value, ctypes.c_float)
        if name == "pad_index":
            return self.array([value])
        return CONSTANTS[value.upper()] if isinstance(value, str) else value

    def invoke(self, function, *more):
        """Returns the status and the message."""
        function = getattr(self.library, f"ssm_cuda_{function}")
        status = function(ctypes.byref(self.context), ctypes.byref(self.args), *more)
        return status, self.library.ssm_cuda_last_error().decode()

    def workspace_bytes(self):
        count = ctypes.c_size_t(2**60)
        status, message = self.invoke(f"{self.name}_workspace", ctypes.byref(count))
        assert status == OK, message
        return count.value

    def run(self, workspace_bytes=0):
        """The workspace is unaligned and full of NaN, and nothing around it may change."""
        memory = torch.full((workspace_bytes + 600,), 255, dtype=torch.uint8, device=self.device)
        self.context.workspace = memory.data_ptr() + 259
        self.context.workspace_bytes = workspace_bytes
        result = self.invoke(self.name)
        assert memory[:259].eq(255).all() and memory[259 + workspace_bytes :].eq(255).all()
        return result
