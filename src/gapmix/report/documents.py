"""Write manuscript tables as Word, LaTeX or xlsx. Every cell is written as text, never as a formula or markup."""

import io
import os
import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

lazy from docx import Document
lazy from docx.enum.text import WD_ALIGN_PARAGRAPH
lazy from docx.shared import Pt
lazy from xlsxwriter import Workbook

from gapmix.utils.atomic_write import open_atomically
from gapmix.utils.errors import InputError
from gapmix.utils.summary import TextTable
from gapmix.utils.text import escape_control_characters

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)
# A hyphen that starts a number, unlike that of a range such as "1-2".
_MINUS_SIGN = re.compile(r"(?<![^\s(\[])-(?=\.?\d)")


class ManuscriptTable(NamedTuple):
    """A table with its title and its footnote."""

    title: str
    text_table: TextTable
    note: str

    def list_escaped_rows(self) -> list[list[str]]:
        """Return the header and the rows, with control characters escaped."""
        return [
            [escape_control_characters(cell) for cell in row] for row in (self.text_table.header, *self.text_table.rows)
        ]


def _escape_latex(text: str) -> str:
    """Escape the special characters of LaTeX, and typeset the minus sign of each negative number."""
    return "$-$".join(segment.translate(_LATEX_ESCAPES) for segment in _MINUS_SIGN.split(text))


def _render_latex(tables: Sequence[ManuscriptTable]) -> bytes:
    lines = [r"% Needs \usepackage{booktabs,longtable}."]
    for table in tables:
        header, *rows = (" & ".join(_escape_latex(cell) for cell in row) + r" \\" for row in table.list_escaped_rows())
        n_text_columns = table.text_table.n_text_columns
        alignments = "l" * n_text_columns + "r" * (len(table.text_table.header) - n_text_columns)
        note = _escape_latex(escape_control_characters(table.note))
        lines += [
            rf"\begin{{longtable}}{{{alignments}}}",
            rf"\caption{{{table.title}}} \\",
            r"\toprule",
            header,
            r"\midrule",
            r"\endhead",
            *rows,
            r"\bottomrule",
            r"\end{longtable}",
            rf"\noindent{{\small\emph{{Note.}} {note}}}",
            "",
        ]
    return "\n".join(lines).encode()


def _render_docx(tables: Sequence[ManuscriptTable]) -> bytes:
    document = Document()
    for table_number, table in enumerate(tables, start=1):
        document.add_paragraph(f"Table {table_number}. {table.title}", style="Caption")
        word_table = document.add_table(0, len(table.text_table.header), style="Light Shading")
        for row in table.list_escaped_rows():
            for column_index, (cell, text) in enumerate(zip(word_table.add_row().cells, row, strict=True)):
                cell.paragraphs[0].add_run(text).font.size = Pt(9)
                if column_index >= table.text_table.n_text_columns:
                    cell.paragraphs[0].alignment = WD_ALIGN_PARAGRAPH.RIGHT
        document.add_paragraph(f"Note. {escape_control_characters(table.note)}")
    buffer = io.BytesIO()
    document.save(buffer)
    return buffer.getvalue()


def _render_xlsx(tables: Sequence[ManuscriptTable]) -> bytes:
    buffer = io.BytesIO()
    with Workbook(buffer, {"in_memory": True}) as workbook:
        for table in tables:
            sheet = workbook.add_worksheet(table.title)
            rows = table.list_escaped_rows()
            for row_index, row in enumerate(rows):
                for column_index, text in enumerate(row):
                    alignment = "left" if column_index < table.text_table.n_text_columns else "right"
                    cell_format = workbook.add_format({"bold": row_index == 0, "align": alignment})
                    sheet.write_string(row_index, column_index, text, cell_format)
            sheet.autofit()
            sheet.write_string(len(rows) + 1, 0, f"Note. {escape_control_characters(table.note)}")
    return buffer.getvalue()


def select_document_renderer(path: str | os.PathLike[str]) -> Callable[[Sequence[ManuscriptTable]], bytes]:
    """Return the renderer for the suffix of `path`, or raise `InputError` if the format is unavailable."""
    renderers = {".docx": _render_docx, ".tex": _render_latex, ".xlsx": _render_xlsx}
    suffix = Path(path).suffix.lower()
    if suffix not in renderers:
        raise InputError(f"Manuscript tables must be written as .docx, .tex or .xlsx; got {os.fspath(path)!r}.")
    if suffix == ".docx" and not find_spec("docx"):
        raise InputError("Writing a .docx file requires the python-docx package. Install it, or use .tex or .xlsx.")
    return renderers[suffix]


def write_tables(tables: Sequence[ManuscriptTable], path: str | os.PathLike[str]) -> None:
    """Write `tables` to one file, in the format that the suffix of `path` selects."""
    content = select_document_renderer(path)(tables)
    with open_atomically(path) as file:
        file.write(content)
