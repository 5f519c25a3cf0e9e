"""What lit needs to run these tests. The paths come from the build's lit.site.cfg.py."""

import os

import lit.formats

config.name = "fusec"
config.test_format = lit.formats.ShTest(execute_external=True)
config.suffixes = [".cnn", ".rules", ".graph", ".stages", ".schedule", ".kernels", ".test"]
config.excludes = ["Inputs"]
config.test_source_root = os.path.dirname(__file__)

# lit tries these in order, so a name comes before any prefix of it.
for tool in ("fusec-opt", "fusec-host", "fusec-random", "fusec"):
    config.substitutions.append((f"%{tool}", os.path.join(config.fusec_bin, tool)))
config.substitutions.append(("%root", config.fusec_root))

config.environment["PATH"] = os.pathsep.join([config.llvm_bin, os.environ["PATH"]])
config.environment["XDG_CACHE_HOME"] = os.path.join(config.test_exec_root, "cache")
for name in ("CXX", "CUDA_HOME", "CUDA_PATH", "HOME"):
    if name in os.environ:
        config.environment[name] = os.environ[name]
