"""`python -m add2 run`: a program under `enable()`, unedited."""

import argparse
import atexit
import os
import runpy
import sys
from pathlib import Path

from ._takeover import enable, stats


def _report() -> None:
    rank = f"rank {os.environ['RANK']}\n" if "RANK" in os.environ else ""
    sys.stderr.write(f"{rank}{stats()}\n")  # One write, so that ranks do not mix their lines.


def run(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m add2 run",
        usage="%(prog)s [--verify] [--exclude NAMES] (script.py | -m module) [ARGS ...]",
        description="Runs a program with add2 enabled on every device, and prints add2.stats().",
    )
    parser.add_argument("--verify", action="store_true", help="check every call against torch")
    parser.add_argument(
        "--exclude", action="append", default=[], metavar="NAMES",
        help="operators to leave to torch, such as mul,cat",
    )  # fmt: skip
    parser.add_argument("-m", action="store_true", help="the program is a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(words)
    if not options.command:
        parser.error("name a script, or a module after -m")
    program = options.command[0]
    if not options.m and not Path(program).exists():
        parser.error(f"there is no file {program}")

    excluded = [name for names in options.exclude for name in names.split(",") if name]
    try:
        for device in ("cuda", "cpu"):
            enable(device, exclude=excluded, verify=options.verify)
    except ValueError as error:
        parser.error(str(error))

    atexit.register(_report)
    sys.argv = options.command
    if options.m:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(program).resolve().parent)
        runpy.run_path(program, run_name="__main__")
