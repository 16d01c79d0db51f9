"""Rebuild the shipped SPIR-V of every kernel whose source has changed."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .._files import writing
from . import spirv


def rebuild(sources: Path = spirv.SOURCES, everything: bool = False) -> None:
    def build(module: spirv.Module) -> None:
        binary = module.compile()
        with writing(module.shipped) as file:
            file.write(binary)
        print(f"built {module.shipped.name}", flush=True)

    missing, left_over = spirv.stale(sources)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, spirv.all_modules(sources) if everything else missing))
    for path in left_over:
        path.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m rawkernels.sycl", description=__doc__)
    parser.add_argument("--all", action="store_true", help="rebuild the unchanged ones too")
    try:
        rebuild(everything=parser.parse_args().all)
    except spirv.CompileError as error:
        sys.exit(str(error))
