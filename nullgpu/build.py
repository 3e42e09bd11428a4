"""Compiles native/ into one library, against the headers that come with torch's CUDA wheels."""

import hashlib
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

NATIVE = Path(__file__).with_name("native")
WHEELS = Path(sysconfig.get_path("purelib")) / "nvidia"
CUDA, NCCL = WHEELS / "cu13", WHEELS / "nccl"

_PRODUCT = re.compile(r"cublas([SDCZH](gem[mv]|dot)|GemmEx|GemmStrided|DotEx)")
_NCCL_INVALID_USAGE = 5


class BuildError(Exception):
    pass


def build() -> Path:
    """The library, which is kept in the Python environment and compiled again when a source changes."""
    if not all(path.is_dir() for path in (CUDA / "include/crt", CUDA / "include/nv", NCCL)):
        raise BuildError(
            f"The null GPU needs a CUDA 13 build of torch and CUDA's headers in {sys.prefix}.\n"
            "`make test-cuda` sets up an environment that has them."
        )
    sources = [*sorted(NATIVE.iterdir()), Path(__file__), NCCL / "include/nccl.h"]
    digest = hashlib.sha1(b"".join(path.read_bytes() for path in sources)).hexdigest()
    library = Path(sys.prefix, "nullgpu", digest[:12], "libcuda.so.1")
    if not library.exists():
        _compile(library)
    return library


def _compile(library: Path) -> None:
    if not shutil.which("g++"):
        raise BuildError("The null GPU is compiled by g++, which is not installed.")
    library.parent.mkdir(parents=True, exist_ok=True)
    defaults, draft = library.with_name("defaults.cc"), library.with_name("draft")
    defaults.write_text("\n".join(_default_definitions()))
    command = [
        *("g++", "-std=c++17", "-O1", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"),
        *("-isystem", CUDA / "include", "-isystem", NCCL / "include"),
        *(*NATIVE.glob("*.cc"), defaults, "-ldl", "-o", draft),
    ]
    if subprocess.call(list(map(str, command))):
        raise BuildError("The null GPU does not compile.")
    draft.rename(library)


def _default_definitions() -> Iterator[str]:
    """C++ for every function of the libraries. Being weak, each gives way to one in native/.

    Those of CUDA and cuBLAS do nothing and succeed. Those of NCCL fail, so that no data is lost unseen.
    """
    yield 'extern "C" {'
    yield "int null_blas_product();"
    yield "static int succeed() { return 0; }"
    yield "static int multiply() { return null_blas_product(); }"
    yield f"static int refuse() {{ return {_NCCL_INVALID_USAGE}; }}"
    for name in sorted(_function_names()):
        body = "succeed"
        if name.startswith("nccl"):
            body = "refuse"
        elif _PRODUCT.match(name):
            body = "multiply"
        yield f'int {name}() __attribute__((weak, alias("{body}")));'
    yield "}"


def _function_names() -> set[str]:
    libraries = [CUDA / f"lib/lib{name}.so.13" for name in ("cudart", "cublas", "cublasLt")]
    listing = subprocess.check_output(
        ["nm", "--dynamic", "--defined-only", *libraries, NCCL / "lib/libnccl.so.2"], text=True
    )
    exported = re.findall(r" [TW] ((?:cu|__cuda|nccl)\w+)", listing)
    # No wheel holds the driver itself, so its names come from its header.
    of_the_driver = re.findall(r"\bcu[A-Z]\w+", (CUDA / "include/cuda.h").read_text())
    return {*exported, *of_the_driver}
