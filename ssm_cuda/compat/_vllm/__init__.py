"""The vLLM plug-in. Its layers import vLLM, so they load only after its version is checked."""

import re

from .fallback import report

# The layout of the pools and the meaning of the metadata are no stable interface. A development
# build is numbered after the last release, but may already have those of the next.
_KNOWN_VERSIONS = re.compile(r"0\.36\.\d+(\.post\d+)?(\+.*)?")


def register_layers() -> None:
    """Replaces each layer that it can. A second call changes nothing."""
    import vllm

    if not _KNOWN_VERSIONS.fullmatch(vllm.__version__):
        report("every layer", f"the plug-in is for vLLM 0.36, and this is {vllm.__version__}")
        return
    try:
        from .registration import replace_layers
    except ImportError as error:
        report("every layer", f"this vLLM lacks a name that the plug-in needs ({error})")
        return
    replace_layers()
