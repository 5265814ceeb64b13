"""Implements the `health` and `drift` commands."""

from __future__ import annotations

import contextlib
import enum
import os
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import infdeploy
from infdeploy.cli.options import with_shared_options
from infdeploy.cli.running import BAD_INPUT, INTERRUPTED, Output
from infdeploy.cli.terminal import is_interactive, write
from infdeploy.findings import bad_input
from infdeploy.operations.reports.results import OnEvent, ignore
from infdeploy.project.fleet import Fleet

if TYPE_CHECKING:
    from infdeploy.operations.reports.judgements import DriftReport, HealthReport

    Status = HealthReport | DriftReport

_A_DAY = 86400
_NARROWEST, _CLEAR_SCREEN = 80, "\x1b[H\x1b[2J"


class Form(enum.StrEnum):
    table = "table"
    markdown = "markdown"
    prometheus = "prometheus"


Format = Annotated[Form, typer.Option("--format", help="How to write the report.")]
File = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write it there, in one step.")]
Html = Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Also write a self-contained page.")]


@with_shared_options()
def health(
    fleet: Fleet,
    output: Output,
    heal: Annotated[bool, typer.Option("--heal", help="Restart the replicas that are down.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Check again and again, until Ctrl-C.")] = False,
    interval: Annotated[
        float, typer.Option("--interval", min=0, max=_A_DAY, metavar="SECONDS", help="The pause of --watch.")
    ] = 10,
    timeout: Annotated[
        float | None,
        typer.Option(
            "--timeout",
            min=0.1,
            max=_A_DAY,
            metavar="SECONDS",
            help="For a request. Default: readiness.request_timeout.",
        ),
    ] = None,
    form: Format = Form.table,
    file: File = None,
    html: Html = None,
) -> int:
    """Have every replica generate, and say why if one cannot."""

    def operation(on_event: OnEvent) -> Status:
        if watch and (heal or output.as_json):
            problem = "restart a crashing server without end" if heal else "never finish its one object"
            raise bad_input(
                "usage", f"with {'--heal' if heal else '--json'}, --watch would {problem}", "use one of them"
            )
        progress = on_event if heal else ignore
        return infdeploy.health(fleet, heal=heal, timeout=timeout, connections=connections, on_event=progress)

    next_step = "Each fix is given above. `infdeploy logs` shows what the replicas wrote."
    writer = _Writer(output, form, file, html, next_step, clears_screen=watch)
    with contextlib.suppress(KeyboardInterrupt), infdeploy.Connections() as connections:
        status = writer.run(operation)
        while watch and status not in (BAD_INPUT, INTERRUPTED):
            time.sleep(interval)
            status = writer.run(operation)
        return status
    return INTERRUPTED


@with_shared_options()
def drift(
    fleet: Fleet,
    output: Output,
    refresh: Annotated[bool, typer.Option("--refresh", help="Also ask whether tags and revisions have moved.")] = False,
    form: Format = Form.table,
    file: File = None,
    html: Html = None,
) -> int:
    """Compare the files, the recorded releases and what runs. Changes nothing; exits 3 on drift."""
    next_step = "Each fix is given above. `infdeploy plan` shows what `up` would do."
    return _Writer(output, form, file, html, next_step).run(lambda _: infdeploy.drift(fleet, refresh=refresh))


@dataclass(frozen=True)
class _Writer:
    """Writes a report of `health` or `drift` to the terminal or to files, in the chosen format."""

    output: Output
    form: Form
    file: Path | None
    html: Path | None
    # Ends a table that has errors or differences.
    next_step: str
    clears_screen: bool = False

    def run(self, operation: Callable[[OnEvent], Status]) -> int:
        def with_files(on_event: OnEvent) -> Status:
            self._check()
            report = operation(on_event)
            if self.file:
                _replace(self.file, self._text(report))
            if self.html:
                from infdeploy.reporting.page import page

                _replace(self.html, page(report))
            return report

        lists_findings = self.form != Form.prometheus and not self.file
        return self.output.run(with_files, self._show, changes_are_status=True, view_has_findings=lists_findings)

    def _check(self) -> None:
        if self.output.as_json and self.form != Form.table and not self.file:
            raise bad_input("usage", "--json and --format both want standard output", "add --output FILE")
        for path in filter(None, (self.file, self.html)):
            if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
                raise bad_input("bad-output", f"cannot write {path}", "name a file in a folder that exists")

    def _show(self, report: Status) -> None:
        if self.clears_screen and is_interactive(sys.stdout):
            print(f"{_CLEAR_SCREEN}{time.strftime('%X')}, Ctrl-C ends it\n")
        if not self.file:
            text, encoding = self._text(report, is_interactive(sys.stdout)), sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
            if self.form == Form.table and (report.has_errors or report.has_changes):
                write(self.next_step)

    def _text(self, report: Status, is_for_terminal: bool = False) -> str:
        from infdeploy.reporting import markdown, outline, prometheus, screen

        if self.form == Form.prometheus:
            return prometheus.prometheus(report)
        said = outline.outline(report, each=self.output.verbose)
        if self.form == Form.markdown:
            return markdown.markdown(said)
        width = shutil.get_terminal_size().columns if is_for_terminal else _NARROWEST
        return screen.screen(said, width, colour=is_for_terminal and not os.environ.get("NO_COLOR"))


def _replace(path: Path, text: str) -> None:
    """Writes a file in one step, because a reader such as the node exporter may open it at any moment."""
    # Replacing /dev/stdout or a pipe would destroy it.
    is_special = path.exists() and not path.is_file()
    target = path if is_special else path.resolve()
    draft = target if is_special else target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        if not is_special:
            draft.replace(target)
    except OSError as error:
        raise bad_input("bad-output", f"cannot write {path}: {error.strerror}", "name another file") from None
