"""The entry point of the vLLM plug-in.

Every process of vLLM imports this module once ssm_cuda is installed. It lies outside the package,
whose import loads torch and the kernels.
"""

import os


def register() -> None:
    """If SSM_CUDA_VLLM is 1, makes vLLM build its state-space layers on ssm_cuda's operators."""
    if os.environ.get("SSM_CUDA_VLLM") == "1":
        from ssm_cuda.compat._vllm import register_layers

        register_layers()
