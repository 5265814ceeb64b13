"""`templates` lists and describes the project's templates and the built-in ones, without the network."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from infdeploy.findings import NOWHERE, Findings, bad_input, display_path
from infdeploy.formats.hardware import read_hardware
from infdeploy.formats.template import Benchmark, Capacity, Requirements
from infdeploy.operations.reports.results import Report
from infdeploy.project import places
from infdeploy.project.services import ServiceReader
from infdeploy.resources import data_folder

_SUFFIXES = (".json", ".jsonc", ".yaml", ".yml", ".toml")
_FROM_THE_TEMPLATE = (
    *("format", "gpu_types", "hardware", "title", "summary", "explanation"),
    *("notes", "capacity", "requirements", "benchmarks"),
)


@dataclass(frozen=True)
class Entry:
    # What a service's `template` says to use it.
    name: str
    file: str
    built_in: bool
    format: str
    engine: str
    model: str
    gpus: int
    gpu_types: tuple[str, ...]
    hardware: str
    image: str | None
    title: str
    summary: str
    explanation: str
    notes: tuple[str, ...]
    capacity: Capacity
    requirements: Requirements
    benchmarks: tuple[Benchmark, ...]


@dataclass(frozen=True)
class CatalogueReport(Report):
    templates: tuple[Entry, ...] = ()


def search_templates(
    words: Sequence[str] = (),
    model: str | None = None,
    engine: str | None = None,
    hardware: str | None = None,
    folder: str | Path = ".",
) -> CatalogueReport:
    """Returns the templates that match all that is given. A file that does not load draws a warning."""
    findings, entries = Findings(), []
    for name, path in _files(Path(folder)).items():
        own = Findings()
        if entry := _read(name, path, [Path(folder)], own):
            entries.append(entry)
        for problem in [finding for finding in own if finding.severity == "error"][:1]:
            findings.extend([replace(problem, severity="warning", message=f"{name} is not listed: {problem.message}")])
    matching = (
        entry
        for entry in entries
        if all(_mentions(word, *_searched_texts(entry)) for word in " ".join(words).split())
        and _mentions(model or "", entry.model, entry.title)
        and _mentions(engine or "", entry.engine)
        and (not hardware or _suits(entry, hardware))
    )
    return CatalogueReport(tuple(findings), templates=tuple(matching))


def template_info(*names: str | Path, folder: str | Path = ".") -> CatalogueReport:
    """Describes templates. Each name is a path, or a template's name with or without its suffix."""
    findings, known, entries = Findings(), _files(Path(folder)), []
    for name in map(str, names):
        listed = [key for key in known if name in (key, key.rpartition(".")[0])] if not Path(name).is_file() else []
        if len(listed) > 1:
            raise bad_input("ambiguous-template", f'"{name}" is {" and ".join(listed)}', "write the suffix too")
        path = known[listed[0]] if listed else places.find_template(name, NOWHERE, [Path(folder)])
        entries.append(
            _read(listed[0] if listed else name, path, [places.project_folder(path), Path(folder)], findings)
        )
    findings.raise_errors()
    return CatalogueReport(tuple(findings), templates=tuple(filter(None, entries)))


def _files(project: Path) -> dict[str, Path]:
    """Returns the templates' files by name. The project's come first, and hide built-in ones of the same name."""
    found: dict[str, Path] = {}
    for catalogue in (project / "templates", data_folder("templates")):
        for path in _walk(catalogue):
            found.setdefault(path.relative_to(catalogue).as_posix(), path)
    return found


def _walk(catalogue: Path) -> Iterator[Path]:
    for path in sorted(catalogue.rglob("*")):
        parts = path.relative_to(catalogue).parts
        # An inference.yaml's scripts/ may hold data of its own.
        is_aside = "scripts" in parts or any(part.startswith(".") for part in parts)
        if path.suffix.lower() in _SUFFIXES and path.is_file() and not is_aside:
            yield path


def _read(name: str, path: Path, folders: Sequence[Path], findings: Findings) -> Entry | None:
    service = ServiceReader(folders, findings).check_template(path, lambda variable: f"${{{variable}}}")
    if service is None:
        return None
    template = service.template
    return Entry(
        name=name,
        file=display_path(path),
        built_in=path.resolve().is_relative_to(data_folder("templates").resolve()),
        engine=service.engine.name,
        model=service.model,
        gpus=service.gpu_count,
        image=service.image,
        **{key: getattr(template, key) for key in _FROM_THE_TEMPLATE},
    )


def _searched_texts(entry: Entry) -> tuple[str, ...]:
    return entry.name, entry.engine, entry.model, entry.title, entry.summary, entry.hardware, *entry.gpu_types


def _plain(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _mentions(word: str, *texts: str) -> bool:
    """Tells whether a text has the word, whatever its case and punctuation: `llama3` finds Llama-3.1."""
    return any(_plain(word) in _plain(text) for text in texts)


def _suits(entry: Entry, hardware: str) -> bool:
    chip = read_hardware(hardware).chip
    return _plain(chip) in map(_plain, entry.gpu_types) if chip else not entry.gpus
