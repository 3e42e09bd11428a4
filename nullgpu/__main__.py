"""Runs Python on the null GPU: `python -m nullgpu [--gpus N] [--computes BYTES] ARGUMENTS`."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from nullgpu.build import BuildError, build

HERE = Path(__file__).parent


def main() -> int:
    parser = argparse.ArgumentParser("python -m nullgpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("--gpus", type=int, default=8, help="how many H100s there seem to be")
    parser.add_argument(
        "--computes",
        type=int,
        default=2**20,
        metavar="BYTES",
        help="floating-point tensors up to this size hold real values",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="as for python")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")
    options = parser.parse_args()
    arguments = ["-m", *options.module] if options.module else options.script
    try:
        library = build()
    except BuildError as error:
        parser.exit(1, f"{error}\n")

    def first_in(variable: str, *paths: Path) -> dict[str, str]:
        given = filter(None, [os.environ.get(variable)])
        return {variable: os.pathsep.join([*map(str, paths), *given])}

    with tempfile.TemporaryDirectory(prefix="nullgpu-") as mail:
        variables = {
            **os.environ,
            **first_in("LD_PRELOAD", library),
            **first_in("LD_LIBRARY_PATH", library.parent),
            **first_in("PYTHONPATH", HERE / "startup", HERE.parent),
            "NULL_GPU_COUNT": str(options.gpus),
            "NULL_GPU_COMPUTES": str(options.computes),
            "NULL_GPU_MAIL": mail,
            "TRITON_LIBCUDA_PATH": str(library.parent),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # its pool of processes can hold up the exit here
            "JAX_PLATFORMS": "cpu",  # XLA needs far more of the driver than there is here
        }
        return subprocess.call([sys.executable, *arguments], env=variables)


sys.exit(main())
