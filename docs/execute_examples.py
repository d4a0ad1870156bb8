"""Execute the manual's examples, and write their output and figures into the pages.

Usage: python -m docs.execute_examples [PAGE ...]

Each `python` and `sh` block of a page runs in order, in one namespace and one temporary directory. An `output` block
that follows it receives what it printed, and an image that follows it receives the figure that it drew.
"""

import io
import re
import shlex
import shutil
import sys
import tempfile
import warnings
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import matplotlib.pyplot as plt
import polars as pl

import gapmix as gm
from gapmix.cli import main as run_command

PROJECT_ROOT = Path(__file__).parents[1]
PAGES = [PROJECT_ROOT / "README.md", *sorted((PROJECT_ROOT / "docs").glob("*.md"))]
_EXAMPLE = re.compile(
    r"^(?P<block>```(?P<language>python|sh)\n(?P<code>.*?)^```\n)"
    r"(?P<output>\n```output\n.*?^```\n)?"
    r"(?P<image>\n!\[[^\]]*\]\((?P<image_path>[^)]+)\)\n)?",
    re.DOTALL | re.MULTILINE,
)
_MAX_OUTPUT_LINES = 70


def run_example(language: str, code: str, namespace: dict[str, object]) -> str:
    """Run one example, and return its standard output, standard error and gapmix warnings."""
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output), warnings.catch_warnings():
        warnings.simplefilter("default", gm.GapmixWarning)
        warnings.showwarning = lambda message, category, *_: print(f"{category.__name__}: {message}")
        if language == "python":
            exec(code, namespace)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                if run_command(shlex.split(line)[1:]) != 0:
                    raise RuntimeError(f"The command {line!r} failed:\n{output.getvalue()}")
    return output.getvalue()


def format_output_block(output: str) -> str:
    """Return `output` as a Markdown block, truncated to `_MAX_OUTPUT_LINES`."""
    lines = [line.rstrip() for line in output.strip("\n").splitlines()]
    if len(lines) > _MAX_OUTPUT_LINES:
        lines = [*lines[:_MAX_OUTPUT_LINES], "..."]
    return "\n```output\n" + "".join(f"{line}\n" for line in lines) + "```\n"


def execute_page(page: Path, update: bool = False) -> int:
    """Run the examples of `page`, and return their count. If `update`, rewrite its output blocks and figures."""
    page = page.resolve()
    namespace: dict[str, object] = {}

    def execute_match(example: re.Match[str]) -> str:
        output = run_example(example["language"], example["code"], namespace)
        if update and example["image"]:
            plt.figure(plt.get_fignums()[-1]).savefig(page.parent / example["image_path"], dpi=110)
        plt.close("all")
        output_block = format_output_block(output) if example["output"] else ""
        return example["block"] + output_block + (example["image"] or "")

    frame_format = pl.Config(tbl_width_chars=110, tbl_cols=12, float_precision=3, fmt_str_lengths=40)
    with tempfile.TemporaryDirectory() as directory, chdir(directory), frame_format:
        shutil.copytree(PROJECT_ROOT / "examples", "examples")
        text, n_examples = _EXAMPLE.subn(execute_match, page.read_text(encoding="utf-8"))
    if update:
        page.write_text(text, encoding="utf-8")
    return n_examples


if __name__ == "__main__":
    plt.switch_backend("agg")
    for path in sys.argv[1:] or PAGES:
        execute_page(Path(path), update=True)
