"""Implements the `bench` command, and prints its report."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import infdeploy
from infdeploy.cli.options import with_shared_options
from infdeploy.cli.running import Output
from infdeploy.cli.terminal import write
from infdeploy.findings import bad_input
from infdeploy.operations.reports.results import OnEvent
from infdeploy.project.fleet import Fleet

if TYPE_CHECKING:
    from infdeploy.benchmarking.figures import Interval, Level
    from infdeploy.operations.bench import BenchReport

_WIDTH, _HEIGHT = 56, 10

Card = Annotated[Path | None, typer.Option("--output", "-o", metavar="CARD", help="Write a serving card.")]
Against = Annotated[str | None, typer.Option("--against", metavar="CARD", help="Exit 1 if this card's claims fail.")]
Tolerance = Annotated[str, typer.Option("--tolerance", metavar="PERCENT", help="How far short of a claim is fine.")]
Url = Annotated[str | None, typer.Option("--endpoint", metavar="URL", help="Measure this server, from here.")]
Model = Annotated[str | None, typer.Option("--model", metavar="NAME", help="At an endpoint. Default: its first.")]
Key = Annotated[str | None, typer.Option("--api-key-env", metavar="NAME", help="The variable with an endpoint's key.")]
Engine = Annotated[str | None, typer.Option("--engine", metavar="NAME", help="For an endpoint's card.")]
Hardware = Annotated[str | None, typer.Option("--hardware", metavar="NAME", help="For an endpoint's card.")]
Duration = Annotated[float, typer.Option("--duration", min=0.1, metavar="SECONDS", help="About how long to measure.")]
Runs = Annotated[int, typer.Option("--runs", min=1, help="Single-stream runs, as far as there is time.")]
Input = Annotated[int | None, typer.Option("--input-tokens", min=1, max=1 << 21, help="Of each prompt. Default: 128.")]
Answer = Annotated[int | None, typer.Option("--output-tokens", min=2, help="Default: 128, or less on a slow server.")]
Most = Annotated[int, typer.Option("--max-concurrency", min=1, max=4096, help="Where the sweep ends at the latest.")]


@with_shared_options()
def bench(
    fleet: Fleet,
    output: Output,
    card: Card = None,
    against: Against = None,
    tolerance: Tolerance = "10%",
    endpoint: Url = None,
    model: Model = None,
    api_key_env: Key = None,
    engine: Engine = None,
    hardware: Hardware = None,
    duration: Duration = 60,
    runs: Runs = 10,
    input_tokens: Input = None,
    output_tokens: Answer = None,
    max_concurrency: Most = 256,
) -> int:
    """Measure a deployed service, or an endpoint, and write or check a serving card."""

    def operation(on_event: OnEvent) -> BenchReport:
        if bool(endpoint) == bool(fleet.inventory):
            raise bad_input("usage", "bench measures a service or an endpoint", "give either -i or --endpoint")
        if not endpoint and any((model, api_key_env, engine, hardware)):
            raise bad_input("usage", "a service knows its model, key, engine and hardware", "leave those options out")
        return infdeploy.bench(
            infdeploy.Endpoint(endpoint, model, api_key_env, engine, hardware) if endpoint else fleet,
            card=card,
            against=against,
            tolerance=_fraction(tolerance),
            duration=duration,
            runs=runs,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            max_concurrency=max_concurrency,
            on_event=on_event,
        )

    return output.run(operation, _view)


def _fraction(written: str) -> float:
    """Reads a tolerance as a fraction. 10%, 10 and 0.1 are the same."""
    found = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(%?)", written.strip())
    if not found:
        raise bad_input("usage", "--tolerance is no percentage", "write one such as 10%")
    return float(found[1]) / (100 if found[2] or float(found[1]) >= 1 else 1)


def _view(report: BenchReport) -> None:
    single, levels, peak = report.single_stream, report.sweep, report.peak
    if not single or not levels or not peak:
        return
    lengths = f"{single.input_tokens or '?'} tokens in, {single.output_tokens} out"
    write((str(report.target), "bold"), (f"  {lengths}", "dim"))
    write(f"  Single stream  {single.tok_s:,.1f} tokens a second", (_spread(single.tok_s_interval, single.runs), "dim"))
    write(f"  First token    {single.ttft_ms:,.0f} ms")
    write(f"  p99 latency    {single.p99_latency_ms:,.0f} ms")
    at = f"{peak.tok_s:,.1f} tokens a second with {peak.concurrency} at once"
    write(f"  Peak           {at}", (_spread(peak.tok_s_interval, peak.runs), "dim"))
    write()
    write(("  at once  tokens/s  first token      latency          p99", "dim"))
    for one in levels:
        times = "".join(f"{value:10,.0f} ms" for value in (one.ttft_ms, one.latency_ms, one.p99_latency_ms))
        write(f"  {one.concurrency:7}{one.tok_s:10,.1f}{times}")
    for line in ["", *plot(levels)] if levels[1:] else ():
        write(line)
    if report.claims:
        write()
        write((f"Against the card, with a tolerance of {report.tolerance or 0:.0%}:", "bold"))
    for claim in report.claims or ():
        mark = ("  holds ", "green") if claim.holds else ("  short ", "red")
        write(mark, f"{claim.figure:15} {claim.measured:,.1f}, claimed {claim.claimed:,.1f}, limit {claim.limit:,.1f}")
    for path in report.files or ():
        write(f"wrote {path}")


def _spread(interval: Interval | None, runs: int) -> str:
    return f"  (95% interval {interval[0]:,.1f} to {interval[1]:,.1f}, {runs} runs)" if interval else "  (one run)"


def plot(levels: Sequence[Level]) -> list[str]:
    """Draws throughput against latency, and marks each point with its concurrency."""
    top, right = max(one.tok_s for one in levels), max(one.latency_ms for one in levels) or 1
    rows = [[" "] * (_WIDTH + 6) for _ in range(_HEIGHT + 1)]
    points = [(round(one.tok_s / top * _HEIGHT), round(one.latency_ms / right * _WIDTH), one) for one in levels]
    for row, column, _ in points:
        rows[row][column] = "*"
    for row, column, one in points:
        label = str(one.concurrency)
        if not "".join(rows[row][column + 1 : column + 2 + len(label)]).strip():
            rows[row][column + 1 : column + 1 + len(label)] = label
    scale = {row: f"{top * row / _HEIGHT:,.0f}" for row in (0, _HEIGHT // 2, _HEIGHT)}
    lines = [f"{scale.get(at, ''):>10} |{''.join(row)}" for at, row in reversed(list(enumerate(rows)))]
    axis = f"{'0':<{_WIDTH // 2 - 4}}{'latency':<{_WIDTH // 2 - 4}}{f'{right:,.0f} ms':>9}"
    return [f"{'tokens/s':>10}", *lines, f"{'':>10} +{'-' * (_WIDTH + 1)}", f"{'':>12}{axis}"]
