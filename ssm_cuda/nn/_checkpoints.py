"""Finds and reads a language model's checkpoint, in mamba_ssm's format."""

import dataclasses
import json
import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ._config import MambaConfig

CONFIG = "config.json"
PICKLED_WEIGHTS = "pytorch_model.bin"
SAFE_WEIGHTS = "model.safetensors"
_INDEXES = f"{PICKLED_WEIGHTS}.index.json", f"{SAFE_WEIGHTS}.index.json"
_TEXT_OPTIONS = ("layer", "dt_rank", "dt_init", "A_activation")
_MAX_LISTED = 3
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def _from_hub_extra(purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        advice = 'Install it with the extra "hub" of ssm_cuda.'
        raise ImportError(f"{purpose} needs the package {error.name}. {advice}") from error


class Checkpoint:
    """A folder, or else the name of a model on the Hugging Face Hub. Reading runs none of its code.

    A file that cannot be had raises an OSError, and one with the wrong contents a ValueError.
    """

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self.revision = os.fspath(name), revision
        self.folder = Path(name).expanduser()
        if self.folder.is_file():
            raise NotADirectoryError(f"{name} is a file. Pass the folder that has {CONFIG}.")
        is_path = not isinstance(name, str) or name.startswith((".", "/", "~"))
        self.is_local = is_path or self.folder.is_dir()
        if self.is_local and not self.folder.is_dir():
            raise FileNotFoundError(f"there is no folder {name}")
        self.config_file = self._find(CONFIG)
        if not self.is_local:
            # The cache's folder is named for the commit, which the weights must share.
            self.revision = self.config_file.parent.name

    def read_config(self) -> dict[str, Any]:
        return _read_json(self.config_file)

    def read_mamba_config(self) -> MambaConfig:
        fields, file = self.read_config(), self.config_file
        if "model_type" in fields:
            raise ValueError(
                f"{file} describes the model type {fields['model_type']!r} of transformers. Load "
                "it with transformers, and call ssm_cuda.compat.patch_transformers()."
            )
        known = [field.name for field in dataclasses.fields(MambaConfig)]
        if unknown := [key for key in fields if key not in known]:
            raise ValueError(f"{file} has keys that MambaConfig does not: {unknown}")
        # A layer would take the text "false" as true.
        for name in ("ssm_cfg", "attn_cfg"):
            for key, value in fields[name].items() if isinstance(fields.get(name), dict) else ():
                if isinstance(value, str) and key not in _TEXT_OPTIONS:
                    raise ValueError(f"{file}: {key} of {name} must not be text, got {value!r}")
        return MambaConfig(**fields)

    def read_weights(self) -> tuple[dict[str, Tensor], Path]:
        """Returns them, and their file or the index of their files."""
        # The file that mamba_ssm reads and `write_checkpoint` writes comes first.
        file = self._find(PICKLED_WEIGHTS, SAFE_WEIGHTS, *_INDEXES)
        if file.name in _INDEXES:
            shards = [_read_tensors(self._find(name)) for name in _shards_in(file)]
            return {name: weight for shard in shards for name, weight in shard.items()}, file
        weights, other = _read_tensors(file), file.with_name(SAFE_WEIGHTS)
        if self.is_local and other.exists() and other.stat().st_mtime > file.stat().st_mtime:
            newer = _read_tensors(other)
            if not all(
                name in weights and _are_equal(weights[name], newer[name]) for name in newer
            ):
                raise ValueError(f"{other} is newer than {file}, and differs. Remove one of them.")
        return weights, file

    def _find(self, *names: str) -> Path:
        """The first of these files that the checkpoint has."""
        if not self.is_local:
            return self._download(*names)
        for name in names:
            if (self.folder / name).exists():
                return self.folder / name
        raise FileNotFoundError(f"{self.name} has no {' or '.join(names[:2])}")

    def _download(self, *names: str) -> Path:
        with _from_hub_extra(f"{self.name} is not a folder, and downloading it"):
            from huggingface_hub import errors, hf_hub_download
        for name in names:
            try:
                return Path(hf_hub_download(self.name, name, revision=self.revision))
            except errors.EntryNotFoundError as error:
                cause: Exception = error
            except (errors.HFValidationError, errors.HfHubHTTPError) as error:
                cause = error
                break
        raise FileNotFoundError(
            f"{self.name} is not a folder, and the Hugging Face Hub gave no "
            f"{' or '.join(names[:2])} for it: {cause}"
        ) from cause


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f"{key!r} is both {fields[key]!r} and {value!r}")
    return fields


def _read_json(file: Path) -> dict[str, Any]:
    try:
        fields = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{file} must hold a JSON object")
    return fields


def _shards_in(index: Path) -> list[str]:
    files = _read_json(index).get("weight_map")
    names = list(files.values()) if isinstance(files, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise ValueError(f"{index} must have a weight_map, which names files in its own folder")
    return sorted(set(names))


def unwrapped(name: str) -> str:
    """A parameter's name without the parts that torch.compile and data parallelism add."""
    return name.replace("_orig_mod.", "").removeprefix("module.")


def require_values(weights: Mapping[str, Tensor], subject: str) -> None:
    """Refuses tensors that do not hold all of their values."""
    for name, weight in weights.items():
        if isinstance(weight, Tensor) and weight.is_meta:
            raise ValueError(
                f"{subject}: {name} is on the meta device, and has no values. That is so in a "
                "model that is offloaded, or has not been loaded."
            )
        if hasattr(weight, "device_mesh"):
            raise ValueError(
                f"{subject}: {name} is one rank's shard. Gather the weights first, as "
                "torch.distributed.checkpoint.state_dict.get_model_state_dict can."
            )


def _read_tensors(file: Path) -> dict[str, Tensor]:
    """The tensors are on the CPU, and are mapped from the file where its format allows."""
    with file.open("rb") as opened:
        if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{file} is only a pointer of Git LFS. Run `git lfs pull` there.")
    is_safe = file.suffix == ".safetensors"
    if is_safe:
        with _from_hub_extra(f"reading {file}"):
            from safetensors.torch import load_file
    try:
        if is_safe:
            weights = load_file(file)
        else:
            weights = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{file} is damaged, or holds more than tensors. Other objects are not loaded, since "
            "they can run code."
        ) from error
    except Exception as error:  # Damage comes out of these readers as errors of many types.
        raise ValueError(f"{file} is truncated or damaged: {error!r}") from error
    if not isinstance(weights, Mapping):
        raise ValueError(f"{file} must hold a state dict, got {type(weights).__name__}")
    if others := [repr(key) for key, value in weights.items() if not isinstance(value, Tensor)]:
        inner = [repr(key) for key, value in weights.items() if isinstance(value, Mapping)]
        advice = f". If the weights are under {inner[0]}, save that item alone." if inner else ""
        raise ValueError(f"{file} must hold only tensors, unlike {_listed(others)}{advice}")
    require_values(weights, str(file))
    return {unwrapped(str(name)): weight for name, weight in weights.items()}


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(items[:_MAX_LISTED]) + more


def load_weights(model: nn.Module, weights: dict[str, Tensor], file: Path) -> None:
    """Loads strictly, but a tied parameter may have only one of its names, as in safetensors."""
    own = model.state_dict(keep_vars=True)
    sources: dict[int, str] = {}  # This has a stored name for each of the model's tensors.
    problems = []
    for name in filter(own.__contains__, weights):
        stored, source = weights[name], sources.setdefault(id(own[name]), name)
        if stored.shape != own[name].shape:
            problems.append(f"{name} has shape {tuple(stored.shape)}, not {tuple(own[name].shape)}")
        elif stored.is_floating_point() != own[name].is_floating_point():
            problems.append(f"{name} has the type {stored.dtype}")
        elif source != name and not _are_equal(stored, weights[source]):
            problems.append(f"{name} differs from {source}, although tie_embeddings is true")
    problems = [_listed(problems)] if problems else []
    if missing := [name for name, tensor in own.items() if id(tensor) not in sources]:
        problems.append(f"it lacks {_listed(missing)}")
    if extra := [str(name) for name in weights if name not in own]:
        problems.append(f"the model has no {_listed(extra)}")
    if problems:
        raise ValueError(f"{file} does not match its {CONFIG}: {'; '.join(problems)}")
    model.load_state_dict({name: weights[sources[id(tensor)]] for name, tensor in own.items()})


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """A NaN equals a NaN here, so that a diverged model can be opened."""
    if a.shape != b.shape:
        return False
    return a.is_set_to(b) or torch.allclose(a, b.to(a.dtype), rtol=0, atol=0, equal_nan=True)
