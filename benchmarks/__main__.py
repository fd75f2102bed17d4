"""Runs the cases and prints their table, in Markdown."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.cases import CASES, Bench
from benchmarks.measure import kvaudit


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help="Mooncake's trace; else one is made up")
    parser.add_argument("--case", action="append", choices=CASES, help="only these; repeatable")
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="build the input here, and keep it"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # An installed package has its bytecode, so compiling is no part of any figure.
        os.environ |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{scratch}/bytecode"}
        bench = Bench(options.keep or Path(scratch), options.trace, options.scale)
        bench.folder.mkdir(parents=True, exist_ok=True)
        bench.scan(bench.log(300))
        kvaudit("--help")
        print("| What | kvaudit | Beside it |\n| --- | --- | --- |")
        for name in options.case or CASES:
            for row in CASES[name](bench):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
