"""Compiles each kernel of an exported file for an H100, which needs no GPU, and prints its name."""

import runpy
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

for name, kernel in runpy.run_path(sys.argv[1]).items():
    if isinstance(kernel, triton.JITFunction) and "N" in kernel.arg_names:
        types = {"N": "i32", "N_TILE": "constexpr"}
        signature = {argument: types.get(argument, "*fp32") for argument in kernel.arg_names}
        constants = {"N_TILE": 64} if "N_TILE" in signature else {}
        triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32))
        print(name)
