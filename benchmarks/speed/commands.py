"""Time each command from start to exit, against a script that does the same with pandas and the fastest peer.

`ask` and `sample` have no peer that accepts these tables.
"""

import compileall
import subprocess
import sys
import tempfile
from pathlib import Path

import gapmix
from benchmarks.datasets import TARGETS
from benchmarks.harness import Comparison, TimedCall, get_data_path, register_case

READ_SCRIPT = """
import pickle, sys
import pandas as pd
table, target = pd.read_csv(sys.argv[1], na_values="?").drop(columns="split", errors="ignore"), sys.argv[2]
is_text = [not pd.api.types.is_numeric_dtype(dtype) for dtype in table.dtypes]
def encode_ordinal(table):
    return table.apply(lambda c: c if pd.api.types.is_numeric_dtype(c) else c.astype("category").cat.codes.where(c.notna()))
"""
MIXTURE_SCRIPT = """
from stepmix import StepMix
from stepmix.utils import get_mixed_descriptor
X, columns = get_mixed_descriptor(encode_ordinal(table), categorical_nan=list(table.columns[is_text]), continuous_nan=list(table.columns[[not t for t in is_text]]))
model = StepMix(3, measurement=columns, n_init=3, abs_tol=1e-6, random_state=0, progress_bar=0).fit(X)
print(model.get_parameters())
"""
# For each command: the arguments that follow the input file, and the peer script that follows READ_SCRIPT.
COMMANDS = {
    "inspect": ("", "print(table.describe(include='all'), table.isna().value_counts())"),
    "fit": ("-k 3 --starts 3 --covariance diag", MIXTURE_SCRIPT),
    "impute": (
        "-o imputed.csv",
        """
import miceforest
kernel = miceforest.ImputationKernel(table.astype(dict.fromkeys(table.columns[is_text], "category")), mean_match_candidates=0)
kernel.mice(5)
kernel.complete_data().to_csv("imputed.csv")
""",
    ),
    "classify": (
        "--target {target} --method forest --save model.gapmix",
        """
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import cross_validate
X, y, model = encode_ordinal(table.drop(columns=target)), table[target], RandomForestClassifier(n_jobs=-1)
print(cross_validate(model, X, y, scoring=["accuracy", "neg_log_loss"]))
pickle.dump(model.fit(X, y), open("model.pickle", "wb"))
""",
    ),
    "predict": (
        "-o predicted.csv",
        """
model = pickle.load(open("model.pickle", "rb"))
table.join(pd.DataFrame(model.predict_proba(encode_ordinal(table.drop(columns=target))))).to_csv("predicted.csv")
""",
    ),
}
TARGET_SPEEDUPS = {"inspect": 1.2, "fit": 2.5}


def make_process_call(name, arguments, directory, target_speedup=2):
    def run_process():
        return subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, check=True)

    return TimedCall(name, run_process, target_speedup=target_speedup)


@register_case("commands")
def compare_commands():
    compileall.compile_dir(Path(gapmix.__file__).parent, quiet=1)  # the installed peers are byte-compiled too
    with tempfile.TemporaryDirectory() as directory:
        for name in ("penguins.csv", "adult.csv.gz"):
            path, target = str(get_data_path(name)), TARGETS[name]
            is_adult = name.startswith("adult")
            for command, (options, script) in COMMANDS.items():
                if command == "fit" and is_adult:  # StepMix takes over eight minutes
                    continue
                files = ["model.gapmix", path] if command == "predict" else [path]
                ignored = ["--ignore", "split"] if is_adult and command != "predict" else []
                arguments = ["-m", "gapmix", command, *files, *options.format(target=target).split(), *ignored]
                peer_arguments = ["-c", READ_SCRIPT + script, path, target]
                yield Comparison(
                    make_process_call("gapmix", arguments, directory),
                    [make_process_call("script", peer_arguments, directory, TARGET_SPEEDUPS.get(command, 2))],
                    label=f"{command} {name}",
                )
