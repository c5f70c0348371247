"""Finds the packages and builds the emulator's stand-in HIP library. Everything else is in pyproject.toml."""

from setuptools import Extension, find_packages, setup

# dialects/ and pipelines/ are installed inside ck_mlir.
FOLDERS = find_packages(include=["ck_mlir*", "dialects*", "pipelines*"])

setup(
    packages=sorted({name if name.startswith("ck_mlir") else f"ck_mlir.{name}" for name in FOLDERS}),
    ext_modules=[
        # A plain shared library, loaded by path and never imported, so it suits any Python version.
        # Optional: without a C compiler, everything but the emulator still installs.
        Extension(
            "ck_mlir.emulator._hip_stand_in",
            sources=["ck_mlir/emulator/hip_stand_in.c"],
            extra_compile_args=["-std=gnu11"],
            optional=True,
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
