# ruff: noqa: F821  (lit defines `config` and `lit_config`)
import os
import shlex
import sys
import tempfile

import lit.formats

config.name = "ck_mlir"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".py"]
config.excludes = ["lit.cfg.py"]
config.test_exec_root = lit_config.params.get("output") or tempfile.mkdtemp()
config.environment.update(os.environ)

python = shlex.quote(sys.executable)
config.substitutions += [
    ("%python", python),
    ("ck-mlir", f"{python} -m ck_mlir"),
    ("FileCheck", f"{python} -m filecheck --enable-var-scope"),
]
