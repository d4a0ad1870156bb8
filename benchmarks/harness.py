"""Time gapmix and its peers alternately, and check that their results are of equal quality."""

import os
import shutil
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CASES: dict[str, Callable[[], Comparison | Iterable[Comparison]]] = {}

_MISSING_R_PACKAGE_STATUS = 3
_N_ROUNDS = 3
# A call that takes longer than this is timed once, because its warm-up cost is negligible.
_SINGLE_RUN_SECONDS = 5
# A short call is repeated for about this long, and the minimum time is reported.
_REPEAT_SECONDS = 0.05
_MAX_REPEATS = 50


@dataclass
class TimedCall:
    """One library's call in a comparison.

    Attributes
    ----------
    name : str
        The library's name.
    run : callable
        The call to time.
    score : callable or None
        Maps the result of `run` to its quality. Higher is better.
    target_speedup : float
        For a peer, the target for the ratio of its time to gapmix's time.
    time_multiplier : float
        Scales the time of a peer that is given a fraction of the work.
    is_self_timed : bool
        True if `run` returns (seconds, result), as a call that runs in another process does.
    """

    name: str
    run: Callable[[], Any]
    score: Callable[[Any], float] | None = None
    target_speedup: float = 2.0
    time_multiplier: float = 1.0
    is_self_timed: bool = False


@dataclass
class Comparison:
    """A gapmix call and its peers. The score of `candidate` may be at most `tolerance` below each peer's."""

    candidate: TimedCall
    peers: list[TimedCall]
    tolerance: float = 0.0
    label: str = ""


def register_case(name):
    """Return a decorator that registers a function, which returns or yields `Comparison` objects, as case `name`."""

    def register_builder(function):
        CASES[name] = function
        return function

    return register_builder


def get_data_path(name: str) -> Path:
    if "GAPMIX_DATA" not in os.environ:
        raise FileNotFoundError(f"set GAPMIX_DATA to the directory that contains {name}")
    return Path(os.environ["GAPMIX_DATA"]) / name


def measure_best_time(call, n_repeats=3):
    """Return the minimum seconds of `n_repeats` calls after one warm-up call, and the last result."""
    durations = []
    for _ in range(n_repeats + 1):
        start = time.perf_counter()
        result = call()
        durations.append(time.perf_counter() - start)
    return min(durations[1:]), result


def time_r_call(package, table, call):
    """Evaluate the R expression `call` with `table` bound to `d`. Return its seconds and its numeric result."""
    if not shutil.which("Rscript"):
        raise FileNotFoundError("Rscript is not on the PATH")
    with tempfile.TemporaryDirectory() as directory:
        table.to_csv(Path(directory, "table.csv"), index=False)
        script = (
            f"if (!suppressMessages(require({package}))) quit(status = {_MISSING_R_PACKAGE_STATUS}); "
            'd <- read.csv("table.csv", stringsAsFactors = TRUE); set.seed(1); '
            f'cat("", system.time(result <- {call})[["elapsed"]], format(result, digits = 12))'
        )
        process = subprocess.run(["Rscript", "-e", script], cwd=directory, capture_output=True, text=True)
    if process.returncode == _MISSING_R_PACKAGE_STATUS:
        raise ImportError(f"the R package {package} is not installed")
    process.check_returncode()
    return tuple(map(float, process.stdout.split()[-2:]))


def build_installed_peers(*factories):
    """Return the result of each factory whose library is installed, and report the others."""
    peers = []
    for factory in factories:
        try:
            peers.append(factory())
        except ImportError as error:
            print(f"{'':<44} a peer is skipped: {error}")
    return peers


def wait_until_idle() -> None:
    """Wait up to a second for the spin-waiting threads of the previous call to sleep."""
    for _ in range(100):
        cpu_seconds = time.process_time()
        time.sleep(0.01)
        if time.process_time() - cpu_seconds < 0.002:
            return


def time_call(call: TimedCall) -> tuple[float, Any]:
    """Return the seconds that `call` takes (the minimum of several runs if it is short) and its result."""
    wait_until_idle()
    if call.is_self_timed:
        return call.run()
    start = time.perf_counter()
    result = call.run()
    seconds = time.perf_counter() - start
    for _ in range(min(_MAX_REPEATS, int(_REPEAT_SECONDS / seconds))):
        start = time.perf_counter()
        call.run()
        seconds = min(seconds, time.perf_counter() - start)
    return seconds * call.time_multiplier, result


def run_comparison(name: str, comparison: Comparison) -> bool:
    """Print one line per peer, with the minimum time of up to three rounds. Return True if all targets are met."""
    calls = [comparison.candidate, *comparison.peers]
    comparison.candidate.run()
    best_seconds = [float("inf")] * len(calls)
    scores = [None] * len(calls)
    for round_index in range(_N_ROUNDS):
        for index, call in enumerate(calls):
            if round_index > 0 and best_seconds[index] / call.time_multiplier > _SINGLE_RUN_SECONDS:
                continue
            seconds, result = time_call(call)
            best_seconds[index] = min(best_seconds[index], seconds)
            if round_index == 0 and call.score:
                scores[index] = call.score(result)
    all_met = True
    for peer, peer_seconds, peer_score in zip(comparison.peers, best_seconds[1:], scores[1:], strict=True):
        speedup = peer_seconds / best_seconds[0]
        is_as_accurate = peer_score is None or scores[0] >= peer_score - comparison.tolerance
        is_fast_enough = speedup >= peer.target_speedup
        status = "met" if is_fast_enough else "MISSED"
        if not is_as_accurate:
            status = "WORSE RESULT"
        score_text = "" if peer_score is None else f"  quality {scores[0]:.8g} vs {peer_score:.8g}"
        print(
            f"{f'{name} {comparison.label}':<44} {best_seconds[0]:9.4f} s  {peer.name:<18} {peer_seconds:9.4f} s "
            f"{speedup:7.1f}x  (target {peer.target_speedup:g}x: {status}){score_text}",
            flush=True,
        )
        all_met &= is_as_accurate and is_fast_enough
    return all_met


def run_cases(prefixes: list[str]) -> bool:
    """Run the cases whose names start with one of `prefixes`, or all cases. Return True if all targets are met."""
    warnings.simplefilter("ignore")
    all_met = True
    for name, build_comparisons in CASES.items():
        if prefixes and not name.startswith(tuple(prefixes)):
            continue
        try:
            comparisons = build_comparisons()
            if isinstance(comparisons, Comparison):
                comparisons = [comparisons]
            for comparison in comparisons:
                all_met &= run_comparison(name, comparison)
        except (ImportError, FileNotFoundError) as error:
            print(f"{name:<44} skipped: {error}")
    return all_met


def run_selected(benchmarks: dict[str, Callable[[], None]], names: list[str]) -> None:
    """Run the `benchmarks` that `names` lists, or all of them if `names` is empty."""
    for name, benchmark in benchmarks.items():
        if not names or name in names:
            benchmark()
