"""Prints the reports of `command` and `templates` for people."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from infdeploy.cli.terminal import write
from infdeploy.operations.reports.results import Report
from infdeploy.safe_text import harmless

if TYPE_CHECKING:
    from infdeploy.operations.command import CommandReport
    from infdeploy.operations.templates import CatalogueReport, Entry

_FIGURES = {
    "tok_s": "tok/s, one stream",
    "ttft_ms": "first token, ms",
    "peak_tok_s": "tok/s, peak",
    "concurrency": "streams at peak",
    "status": "status",
    "author": "by",
    "date": "on",
}


def command(report: Report) -> None:
    shown = cast("CommandReport", report)
    if not shown.ok:
        return
    line = " ".join([*(f"{name}={shlex.quote(value)}" for name, value in shown.env.items()), shlex.join(shown.argv)])
    # A shell has to get a line break in an argument as it is; a terminal must not get control characters.
    print(harmless(line) if sys.stdout.isatty() else line, flush=True)


def listing(report: Report) -> None:
    entries = cast("CatalogueReport", report).templates
    if not entries:
        write("No template matches.")
        return
    rows = [["TEMPLATE", "ENGINE", "MODEL", "GPUS", "TOK/S", "TTFT MS"]]
    for entry in entries:
        speed = [_figure(getattr(one, key)) for one in entry.benchmarks[:1] for key in ("tok_s", "ttft_ms")]
        rows.append([entry.name, entry.engine, entry.model, _gpus(entry), *(speed or ["", ""])])
    _table(rows)


def info(report: Report) -> None:
    entries = cast("CatalogueReport", report).templates
    for position, entry in enumerate(entries):
        if position:
            write()
        write((entry.name, "bold"), f"  {entry.title}")
        _table([["  " + name, value] for name, value in _facts(entry).items() if value], has_heading=False)
        for paragraph in filter(None, (entry.summary, entry.explanation, *entry.notes)):
            write(f"  {' '.join(paragraph.split())}")
    results = [(entry, benchmark) for entry in entries for benchmark in entry.benchmarks]
    if results:
        write()
        heading = [
            ["BENCHMARKS", *(entry.title for entry, _ in results)],
            ["hardware", *(e.hardware for e, _ in results)],
        ]
        _table(
            heading + [[label, *(_figure(getattr(one, key)) for _, one in results)] for key, label in _FIGURES.items()]
        )


def _facts(entry: Entry) -> dict[str, str | None]:
    def listed(values: object) -> str:
        pairs = ((name, value) for name, value in vars(values).items() if value)
        return ", ".join(f"{name} {' '.join(value) if isinstance(value, tuple) else value}" for name, value in pairs)

    return {
        "file": entry.file,
        "format": entry.format,
        "engine": entry.engine,
        "image": entry.image,
        "model": entry.model,
        "GPUs": _gpus(entry),
        "capacity": listed(entry.capacity),
        "needs": listed(entry.requirements),
    }


def _gpus(entry: Entry) -> str:
    if not entry.gpus:
        return "none"
    return f"{entry.gpus} x {' '.join(entry.gpu_types)}" if entry.gpu_types else str(entry.gpus)


def _figure(value: object) -> str:
    return "-" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _table(rows: Sequence[Sequence[str]], has_heading: bool = True) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for position, row in enumerate(rows):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        write((line, "bold" if has_heading and not position else ""))
