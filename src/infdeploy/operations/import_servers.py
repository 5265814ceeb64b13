"""`import` writes hand-run servers as templates and a playbook. Nothing that is read is run, and no host is changed."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from infdeploy.documents.reading import parse_document, read_text
from infdeploy.documents.tree import Table
from infdeploy.engines.roles import Engines
from infdeploy.findings import NOWHERE, BadInput, Finding, Findings, Origin, bad_input, display_path
from infdeploy.formats.placeholders import HOME_MARK
from infdeploy.hostside.shared.redaction import Redactor
from infdeploy.importing.launch import Launch
from infdeploy.importing.readers.files import read_launches
from infdeploy.importing.secret_values import traced
from infdeploy.importing.services.grouping import Imported, as_services
from infdeploy.importing.services.servers import Server, as_server
from infdeploy.importing.services.settings import read_settings
from infdeploy.importing.services.writing import Writer
from infdeploy.importing.sources import Sources
from infdeploy.importing.unknowns import shown
from infdeploy.operations.reports.results import OnEvent, Report, ignore
from infdeploy.project.extra_vars import read_extra_vars
from infdeploy.project.fleet import Fleet
from infdeploy.project.services import ServiceReader
from infdeploy.project.variables import Variables


@dataclass(frozen=True)
class ImportedService:
    name: str
    engine: str
    model: str
    hosts: tuple[str, ...]
    replicas: int
    # What `up` needs before it can deploy it: variables in its environment, and values for -e.
    secrets: tuple[str, ...]
    variables: tuple[str, ...]


@dataclass(frozen=True)
class ImportReport(Report):
    services: tuple[ImportedService, ...] = ()


def import_servers(
    *sources: str | Path | Fleet,
    text: str | None = None,
    folder: str | Path = ".",
    hosts: str = "all",
    name: str | None = None,
    playbook: str = "site.yml",
    extra_vars: Mapping[str, object] | Sequence[str] = (),
    on_event: OnEvent = ignore,
) -> ImportReport:
    """Imports servers from files, from `text` as a file would hold it, and from what runs on a fleet's hosts.

    The warnings say what is left behind. Raises `BadInput`, with nothing written, if a file is in the way.
    """
    findings, folder = Findings(), Path(folder)
    extra = Variables(None, None, Table(), read_extra_vars(extra_vars, findings))
    given = {key: extra.text(key) or "" for key in extra.table}
    _check_options(bool(sources) or text is not None, name, playbook, findings)
    read: list[tuple[Launch, Sources]] = []
    texts = [(None, text)] if text is not None else []
    for file, content in [
        *texts,
        *((Path(one), read_text(Path(one))) for one in sources if not isinstance(one, Fleet)),
    ]:
        plain = content.lstrip("\ufeff").replace("\r\n", "\n")
        read += [(launch, Sources(file, given)) for launch in read_launches(plain, file, given, findings)]
    for fleet in (one for one in sources if isinstance(one, Fleet)):
        from infdeploy.operations.unmanaged.find import running_on

        launches = running_on(fleet, findings, on_event)
        if launches is None:
            return ImportReport(tuple(findings))
        read += [(launch, Sources(None, given)) for launch in launches]

    servers = _servers(read, Engines([folder.absolute()]), findings)
    redact = Redactor(value for one, _ in read for value in traced(one.variables) | traced(one.env))
    if not servers:
        findings.error("no-server", "no inference server was found to import", "see the warnings, if there are any")
        if not any(isinstance(one, Fleet) for one in sources):
            raise BadInput(_redacted(findings, redact))
        return ImportReport(_redacted(findings, redact))
    services = as_services(servers, hosts, name, findings)
    writer = Writer(services, next((own.folder for one, own in read if not one.host), None), findings)
    path = folder / "playbooks" / (playbook if playbook.endswith((".yml", ".yaml")) else f"{playbook}.yml")
    files = {folder / "templates" / key: content for key, content in writer.templates.items()} | {path: writer.playbook}
    _write(files)
    _check_services(path, writer, folder, findings)
    summaries = tuple(_summary(one, writer) for one in services)
    return ImportReport(_redacted(findings, redact), files=tuple(map(display_path, files)), services=summaries)


def _check_options(has_source: bool, name: str | None, playbook: str, findings: Findings) -> None:
    if not has_source:
        findings.error("usage", "there is nothing to import", "name a file, paste a line, or give an inventory with -i")
    if name is not None and not re.fullmatch("[a-z0-9]([a-z0-9-]{0,46}[a-z0-9])?", name):
        findings.error("usage", f'"{name}" is no name for a service', "use lower-case letters, digits and hyphens")
    if not playbook or "/" in playbook:
        findings.error("usage", "--playbook takes a file's name", "choose the project's folder with -o")
    findings.raise_errors()


def _servers(read: Iterable[tuple[Launch, Sources]], engines: Engines, findings: Findings) -> list[Server]:
    servers = []
    for launch, sources in read:
        assert launch.command
        if not (engine := engines.get(launch.command.engine, NOWHERE, findings)):
            raise BadInput(findings)
        settings = read_settings(launch, engine, sources)
        servers.append(as_server(settings))
        findings.extend(settings.launch.left)
    return [server for server in servers if server]


def _write(files: Mapping[Path, str]) -> None:
    findings, written = Findings(), []
    try:
        for path, text in files.items():
            if path.is_symlink() or (path.exists() and (not path.is_file() or path.read_bytes() != text.encode())):
                option = "--playbook" if path.parent.name == "playbooks" else "--name"
                fix = f"choose another name with {option}, or another folder with -o"
                findings.error("file-exists", "this file is in the way", fix, Origin(path))
        findings.raise_errors()
        for path in [path for path in files if not path.exists()]:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "xb") as stream:
                written.append(path)
                stream.write(files[path].encode())
    except OSError as error:
        for path in written:
            with contextlib.suppress(OSError):
                os.unlink(path)
        message = f"cannot write {error.filename or 'the files'}: {error.strerror}"
        raise bad_input("cannot-write", message, "choose another -o") from None


def _check_services(path: Path, writer: Writer, folder: Path, findings: Findings) -> None:
    """Reports what `validate` would say of the new files. These are only warnings, as the user can now correct them."""
    found = Findings()
    reader = ServiceReader([folder.absolute()], found)
    for keys in parse_document(writer.playbook, path, found):
        for variable in writer.unknown[keys["name"]]:
            fix = f"import again with -e {variable}=..., or give it to `up` in that way or in the inventory"
            found.warn("unset-variable", f"{keys['name']} needs a value for {variable}", fix, keys.origin)
        if not writer.unknown[keys["name"]]:
            host = Table(keys.origin)
            host.put("inventory_hostname", keys["hosts"][0], keys.origin)
            reader.read(
                Variables(None, None, host, Table()).render(keys, keys.origin, found), "systemd", lambda _: None
            )
    findings.extend(replace(one, severity="warning") for one in found)


def _summary(service: Imported, writer: Writer) -> ImportedService:
    name, hosts, first = service.keys["name"], service.keys["hosts"], service.servers[0]
    model = shown(first.model).replace(HOME_MARK, "~")
    listed = tuple(hosts) if isinstance(hosts, list) else (hosts,)
    needs = tuple(dict.fromkeys(service.variables)), tuple(writer.unknown[name])
    return ImportedService(name, first.engine, model, listed, len(service.servers), *needs)


def _redacted(findings: Findings, redact: Redactor) -> tuple[Finding, ...]:
    return tuple(replace(one, message=redact(one.message), fix=redact(one.fix)) for one in findings)
