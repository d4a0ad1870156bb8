"""Fuzz the table reader, the query parser and the model loader. Usage: python -m benchmarks.fuzz [N_CASES [FIRST_SEED]].

Each mutated input must produce a result or an `InputError`, within the time and memory limits.
"""

import faulthandler
import gzip
import io
import json
import resource
import sys
import tempfile
import traceback
import warnings
import zipfile
from functools import cache
from pathlib import Path

import numpy as np

import gapmix as gm
from gapmix.persistence.model_file import compute_checksum

ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = 60
MEMORY_LIMIT_BYTES = 8 << 30
BYTE_TOKENS = [b'"', b",", b";", b"\t", b"\n", b"\r", b"\0", b"\xff", b"\xef\xbb\xbf", b"Total", b"1e999", b"-", b"'=", b"(", b"%", b"$", b"9" * 25, b" ", b"NA", b",,,,,,,\n", b"*", b"^a$"]  # fmt: skip
QUERY_TOKENS = [*"()+-*/%<>=,.;'\"", "!=", "<=", "and", "or", "not", "in", "between", "is", "null", "true", "log(", "sqrt(", "power(", "select", "0", "1e308", "-1e-320", "4000", "45.5", "'male'", "sex", "year", "body_mass_g", "bill_depth_mm", "--", "/*"]  # fmt: skip
CONDITIONS = [
    "sex = 'male' and body_mass_g between 3000 and 4000",
    "not ( 17 < bill_depth_mm <= 19 ) or year in ( 2007 , 2009 )",
    "log( body_mass_g ) / bill_depth_mm > 0.5 and flipper_length_mm = 190",
]


@cache
def load_penguins():
    return gm.read_table(ROOT / "examples/penguins.csv")


@cache
def fit_joint_model():
    return gm.JointModel(2, n_components=3, random_state=0).fit(load_penguins())


def choose_item(rng, items):
    return items[rng.integers(len(items))]


def mutate_sequence(rng, sequence, tokens):
    """Apply 1 to 4 insertions, replacements, deletions, repetitions or truncations, half of them near the start."""
    for _ in range(rng.integers(1, 5)):
        index = rng.integers(min(len(sequence), choose_item(rng, [120, 10**9])) + 1)
        head, tail = sequence[:index], sequence[index:]
        length = choose_item(rng, [1, 1, 2, 40])
        edits = [
            choose_item(rng, tokens) + tail,
            choose_item(rng, tokens) + tail[1:],
            tail[length:],
            tail[:length] * 3 + tail,
        ]
        sequence = head + choose_item(rng, [*edits, *edits, tail[:0]])
    return sequence


def read_mutated_table(rng, directory):
    content = (ROOT / "examples/penguins.csv").read_bytes()
    header, _, body = content.partition(b"\n")
    decimal_comma = content.replace(b",", b";").replace(b".", b",")
    content = choose_item(rng, [content[:400], content, header + b"\n" + body * 20, decimal_comma])
    if rng.random() < 0.15:
        binary_path = directory / choose_item(rng, ["a.xlsx", "a.parquet", "a.csv.gz"])
        gm.write_table(load_penguins()[:30], binary_path)
        content = binary_path.read_bytes()
    path = directory / "table"
    encode = choose_item(rng, [bytes, bytes, gzip.compress])
    path.write_bytes(encode(mutate_sequence(rng, content, BYTE_TOKENS)))
    gm.write_table(gm.read_table(path), directory / "copy.csv")


def evaluate_mutated_query(rng, directory):
    tokens = mutate_sequence(rng, choose_item(rng, CONDITIONS).split(), [[token] for token in QUERY_TOKENS])
    text = " ".join(tokens)
    event, given = choose_item(rng, [(text, None), ("year > 2007", text)])
    assert 0 <= fit_joint_model().probability(event, given, n=2000).value <= 1


def _iter_entries(node):
    """Yield (container, key) for every entry of a nested JSON value."""
    entries = node.items() if isinstance(node, dict) else enumerate(node)
    for key, value in entries:
        yield node, key
        if isinstance(value, dict | list):
            yield from _iter_entries(value)


def _corrupt_model_file(rng, content):
    """Return the model file `content` with one value changed and its checksum updated to match."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    manifest = json.loads(archive.read("gapmix.json"))
    arrays = {name[:-4]: np.load(archive.open(name)) for name in archive.namelist() if name.endswith(".npy")}
    array = choose_item(rng, list(arrays.values())) if rng.random() < 0.3 else ()
    if len(array):
        array[rng.integers(len(array), size=3)] = np.array(choose_item(rng, [-1, 0, 255, 2**40])).astype(array.dtype)
    else:
        node, key = choose_item(rng, list(_iter_entries(manifest["model"])))
        node[key] = choose_item(rng, [None, -1, 0, 1, 10**6, 1e300, "x", [], {"tuple": []}])
    manifest["sha256"] = compute_checksum(manifest["model"], arrays)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as corrupted:
        corrupted.writestr("gapmix.json", json.dumps(manifest))
        for name, array in arrays.items():
            with corrupted.open(f"{name}.npy", "w") as entry:
                np.save(entry, array)
    return buffer.getvalue()


def load_mutated_model(rng, directory):
    original_path = choose_item(rng, sorted(ROOT.glob("tests/released/version_*/penguins/*.gapmix")))
    path = directory / "model"
    if rng.random() < 0.5:  # convert the model to the current format
        gm.save(gm.load(original_path), path)
        original_path = path
    content = original_path.read_bytes()
    if rng.random() < 0.2:
        path.write_bytes(mutate_sequence(rng, content, BYTE_TOKENS))
    else:
        path.write_bytes(_corrupt_model_file(rng, content))
    model = gm.load(path)
    method = next(name for name in ("predict", "score_samples", "transform") if hasattr(model, name))
    getattr(model, method)(load_penguins().drop("species", "year")[:20])


CASES = [read_mutated_table, evaluate_mutated_query, load_mutated_model]


def collect_failures(case, seeds):
    """Return {seed: traceback} for the seeds with which `case` raises anything other than `InputError`."""
    tracebacks = {}
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for seed in seeds:
            faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True, file=sys.__stderr__)
            try:
                case(np.random.default_rng(seed), Path(directory))
            except gm.InputError:
                pass
            except KeyboardInterrupt:
                raise
            except BaseException:  # a Rust panic does not derive from Exception
                tracebacks[seed] = traceback.format_exc(-2)
            finally:
                faulthandler.cancel_dump_traceback_later()
    return tracebacks


def main(n_cases=2000, first_seed=0):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    faulthandler.enable()
    n_failed = 0
    for case in CASES:
        tracebacks = collect_failures(case, range(first_seed, first_seed + n_cases))
        seed_by_location = {text.rsplit("\n", 2)[0]: seed for seed, text in tracebacks.items()}
        for seed in seed_by_location.values():
            print(f"seed {seed}:\n{tracebacks[seed]}")
        print(f"{case.__name__}: {len(tracebacks)} of {n_cases} failed", flush=True)
        n_failed += len(tracebacks)
    return 1 if n_failed else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3])))
