"""Runs an operation for a command: shows its progress, prints its report and chooses the exit status."""

from __future__ import annotations

import json
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from infdeploy.cli import views
from infdeploy.cli.progress import progress_display
from infdeploy.findings import Finding, InfdeployError
from infdeploy.operations.reports.results import OnEvent, Outcome, Report
from infdeploy.safe_text import json_without_concealed

FINE, FAILED, BAD_INPUT, DIFFERENCES, INTERRUPTED = 0, 1, 2, 3, 130
_SWITCH_GOES_ON = "a switch under way ends by itself on its host; run the command again to finish"
Reported = TypeVar("Reported", bound=Outcome)


@dataclass(frozen=True)
class Output:
    """Holds the options that say how a command reports, and runs an operation under them."""

    as_json: bool = False
    strict: bool = False
    verbose: bool = False

    def run(
        self,
        operation: Callable[[OnEvent], Reported],
        view: Callable[[Reported], None],
        warnings_are_bad_input: bool = False,
        changes_are_status: bool = False,
        has_replicas: bool = False,
        view_has_findings: bool = False,
        interrupted_fix: str = "",
    ) -> int:
        try:
            with progress_display(self.verbose) as on_event:
                report = operation(on_event)
        except (Exception, KeyboardInterrupt) as error:
            findings, status = self._explain(error, interrupted_fix or (_SWITCH_GOES_ON if has_replicas else ""))
            self.finish(Report(findings, replicas=() if has_replicas else None), views.nothing)
            return status
        if self.strict:
            report = replace(report, findings=tuple(replace(one, severity="error") for one in report.findings))
        self.finish(report, view, view_has_findings)
        if report.has_errors:
            return BAD_INPUT if warnings_are_bad_input else FAILED
        return DIFFERENCES if changes_are_status and report.has_changes else FINE

    def finish(self, report: Reported, view: Callable[[Reported], None], view_has_findings: bool = False) -> None:
        try:
            if self.as_json:
                print(json.dumps(json_without_concealed(report.to_json()), indent=2), flush=True)
            else:
                views.findings(() if view_has_findings else report.findings, self.strict)
                view(report)
        except BrokenPipeError:
            views.stop_writing()

    def _explain(self, error: BaseException, interrupted_fix: str) -> tuple[tuple[Finding, ...], int]:
        if isinstance(error, InfdeployError):
            return error.findings, error.exit_code
        if isinstance(error, BrokenPipeError):
            views.stop_writing()
            return (), FINE
        if isinstance(error, KeyboardInterrupt):
            finding = Finding("error", "interrupted", "interrupted", interrupted_fix)
            return (finding,) if interrupted_fix else (), INTERRUPTED
        # The error's own text is left out unless asked for, as it could quote a secret.
        if os.environ.get("INFDEPLOY_DEBUG"):
            traceback.print_exception(error, file=sys.stderr)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"infdeploy hit a bug: {type(error).__name__} in {os.path.basename(frame.filename)}:{frame.lineno}"
        return (Finding("error", "internal", message, "please report this; INFDEPLOY_DEBUG=1 shows more"),), FAILED
