"""Run the timed cases of `benchmarks.speed`. Usage: python -m benchmarks [CASE_PREFIX ...]."""

import pkgutil
import sys
from importlib import import_module

from benchmarks import harness, speed

for module in pkgutil.iter_modules(speed.__path__):
    import_module(f"benchmarks.speed.{module.name}")
sys.exit(0 if harness.run_cases(sys.argv[1:]) else 1)
