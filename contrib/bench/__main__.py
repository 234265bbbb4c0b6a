"""Runs the benchmark that its argument names, and exits 0 if the goals hold."""

import ast
import importlib
import os
import platform
import signal
import sys
from pathlib import Path

import psutil

from contrib.bench.harness import Report


def benchmarks() -> dict[str, str]:
    found = {}
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py")):
        module = ast.parse(path.read_text())
        if any(getattr(node, "name", "") == "main" for node in module.body):
            found[path.stem] = (ast.get_docstring(module) or "").partition("\n")[0]
    return found


if __name__ == "__main__":
    known = benchmarks()
    if len(sys.argv) < 2 or sys.argv[1] not in known:
        listing = "".join(f"\n  {name:10}{summary}" for name, summary in known.items())
        sys.exit(f"Name a benchmark:{listing}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    memory = psutil.virtual_memory().total / 2**30
    print(f"{known[sys.argv[1]]}\n{os.cpu_count()} cores, {platform.machine()}, {memory:.0f} GiB\n")
    report = Report()
    importlib.import_module(f"contrib.bench.{sys.argv[1]}").main(report)
    sys.exit(0 if report.finish() else 1)
