"""`python -m add2 run`: a program under `enable()`, unedited.

Python itself runs the program, in a fresh process, so that nothing about it differs: `__main__`,
its paths, what it sets before it imports torch. _startup/sitecustomize.py then calls `switch_on`.
"""

import argparse
import atexit
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from ._enable import check_names, command_line, enable
from ._fused_modules import fuse_every_module
from ._fused_optimizers import fuse_every_optimizer
from ._stats import stats


def _report(process: int) -> None:
    rank = f"rank {os.environ['RANK']}\n" if "RANK" in os.environ else ""
    if os.getpid() == process:
        sys.stderr.write(f"{rank}{stats()}\n")  # One write, so that ranks do not mix their lines.


def switch_on(exclude: list[str], verify: bool, fuse: bool, replay: bool) -> None:
    command_line.exclude, command_line.verify = exclude, verify
    for device in ("cuda", "cpu"):
        enable(device)
    if fuse or replay:
        fuse_every_module(replay)
        fuse_every_optimizer()
    atexit.register(_report, os.getpid())


def run(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m add2 run",
        usage="%(prog)s [--fuse | --replay] [--verify] [--exclude NAMES] "
        "(script.py | -m module) [ARGS ...]",
        description="Runs a program with add2 enabled on every device, and prints add2.stats().",
    )
    parser.add_argument("--fuse", action="store_true", help="fuse every model and optimizer")
    parser.add_argument(
        "--replay", action="store_true", help="as --fuse, and replay repeated calls as CUDA graphs"
    )
    parser.add_argument(
        "--verify",
        action="store_true",
        help="check every call against torch, unless it is replayed",
    )
    parser.add_argument(
        "--exclude", action="append", default=[], metavar="NAMES",
        help="operators that enable() is to leave to torch, such as mul,cat",
    )  # fmt: skip
    parser.add_argument("-m", action="store_true", help="the program is a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(words)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("name a script, or a module after -m")
    if not options.m and not Path(options.command[0]).exists():
        parser.error(f"there is no file {options.command[0]}")
    excluded = [name for names in options.exclude for name in names.split(",") if name]
    try:
        check_names(excluded)
    except ValueError as error:
        parser.error(str(error))

    package = Path(__file__).resolve().parent
    request: dict[str, Any] = {
        "options": {
            "exclude": excluded,
            "verify": options.verify,
            "fuse": options.fuse,
            "replay": options.replay,
        },
        "package": str(package),
        "path": os.environ.get("PYTHONPATH"),
    }
    path = [str(package / "_startup"), *filter(None, [request["path"]])]
    variables = {"ADD2_RUN": json.dumps(request), "PYTHONPATH": os.pathsep.join(map(str, path))}
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if sys.flags.ignore_environment:
        # These would hide the start-up file, so they are spelled out.
        flags = [x for x in flags if x not in ("-E", "-I")] + ["-s", "-P"][: 2 * sys.flags.isolated]
        variables["PYTHONPATH"] = path[0]
    flags += ["-u"] * ("-u" in sys.orig_argv[: -len(sys.argv)])
    command = [sys.executable, *flags, *["-m"] * options.m, *options.command]
    os.execve(sys.executable, command, os.environ | variables)
