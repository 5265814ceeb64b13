"""`bench` measures a deployed replica from its own host, or any endpoint from here. It changes no host."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from infdeploy.benchmarking import card as cards
from infdeploy.benchmarking.claims import Claims, Verdict, judge, read_claims
from infdeploy.benchmarking.figures import Level, SingleStream, figures, peak_of
from infdeploy.documents.vault import Vault
from infdeploy.engines.roles import Engines
from infdeploy.findings import NOWHERE, Findings, Origin, bad_input, display_path
from infdeploy.hostside import calls
from infdeploy.hostside.clients import VERIFIED, Refused, Target, generate, get_json, measure, write_text
from infdeploy.hostside.shared.inference import GENERATING
from infdeploy.hostside.shared.messages import News
from infdeploy.hostside.shared.redaction import Redactor
from infdeploy.hostside.shared.server_commands import CUSTOM
from infdeploy.hostside.shared.wire import Call, HostError
from infdeploy.operations.reports.results import Event, OnEvent, Report, ignore
from infdeploy.planning.facts.host import Gpu
from infdeploy.project.fleet import Fleet
from infdeploy.project.secrets import SecretSource

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.bench import Measurement, Method


_INPUT_TOKENS = 128
_MOST_AT_ONCE = 4096
_Measured = tuple["Measurement", cards.Subject | None]


@dataclass(frozen=True)
class Endpoint:
    """Names any OpenAI-compatible server. `engine` and `hardware` go on the card, as the server may not tell them."""

    url: str
    model: str | None = None
    # The name of the environment variable that holds its key.
    api_key_env: str | None = None
    engine: str | None = None
    hardware: str | None = None


@dataclass(frozen=True)
class BenchReport(Report):
    # A host and a replica, or a URL.
    target: str | None = None
    single_stream: SingleStream | None = None
    sweep: tuple[Level, ...] | None = None
    peak: Level | None = None
    tolerance: float | None = None
    claims: tuple[Verdict, ...] | None = None


def bench(
    target: Fleet | Endpoint | str,
    *,
    card: str | Path | None = None,
    against: str | Path | None = None,
    tolerance: float = 0.1,
    duration: float = 60,
    runs: int = 10,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    max_concurrency: int = 256,
    on_event: OnEvent = ignore,
) -> BenchReport:
    """Measures a server, and writes a serving card to `card` if that is given.

    With `against`, a claim of that card which is missed by more than `tolerance` is an error.
    """
    findings = Findings()
    claims = read_claims(against, findings) if against else None
    if not 0 <= tolerance < 1 or duration <= 0 or min(runs, max_concurrency, input_tokens or 1, output_tokens or 1) < 1:
        raise bad_input("usage", "a setting is out of range", "give a tolerance below 100%, and counts above 0")
    if card:
        _check_writable(Path(card), claims)
    method: Method = {
        "seconds": duration,
        "runs": runs,
        "input_tokens": input_tokens or _INPUT_TOKENS,
        "output_tokens": output_tokens or None,
        "max_concurrency": min(max_concurrency, _MOST_AT_ONCE),
        "required_concurrency": None,
    }
    if claims:
        method["input_tokens"] = input_tokens or claims.input_tokens or _INPUT_TOKENS
        method["output_tokens"] = output_tokens or claims.output_tokens
    if claims and claims.concurrency:
        method["required_concurrency"] = min(claims.concurrency, max_concurrency)
        if not card:
            method["max_concurrency"] = min(claims.concurrency, max_concurrency)
    if isinstance(target, Fleet):
        name, result = _of_replica(target, method, bool(card), claims, findings, on_event)
    else:
        endpoint = Endpoint(target) if isinstance(target, str) else target
        name, result = endpoint.url, _of_endpoint(endpoint, method, bool(card), findings, on_event)
    if result is None:
        return BenchReport(tuple(findings), target=name)
    single, levels = figures(result[0], findings)
    report = BenchReport(target=name, single_stream=single, sweep=levels, peak=peak_of(levels))
    if claims:
        report = replace(report, tolerance=tolerance, claims=judge(claims, single, levels, tolerance, findings))
    if card and result[1]:
        try:
            write_text(os.path.abspath(card), cards.card_text(result[1], single, levels, _author()))
            report = replace(report, files=(display_path(Path(card)),))
        except OSError as error:
            findings.error("cannot-write", f"cannot write {card}: {error.strerror}", "choose another -o")
    return replace(report, findings=tuple(findings))


def _check_writable(path: Path, claims: Claims | None) -> None:
    """Refuses a path that the card could not be written to, so that no measurement is wasted."""
    near = next(folder for folder in path.absolute().parents if os.path.exists(folder))
    if not near.is_dir() or not os.access(near, os.W_OK):
        raise bad_input("cannot-write", f"cannot write in {near}", "choose another -o")
    if os.path.lexists(path):
        is_ours = path.is_file() and not path.is_symlink() and path.read_bytes().startswith(cards.HEADING.encode())
        if not is_ours or (claims and claims.origin.file and path.samefile(claims.origin.file)):
            raise bad_input("file-exists", "this file is in the way", "move it, or choose another -o", Origin(path))


def _of_replica(
    fleet: Fleet,
    method: Method,
    for_card: bool,
    claims: Claims | None,
    findings: Findings,
    on_event: OnEvent,
) -> tuple[str | None, _Measured | None]:
    from infdeploy.operations.rollout.deployed import deployed_steps
    from infdeploy.operations.session.opening import observe, open_session
    from infdeploy.ssh.errors import HostFailure

    with open_session(fleet, "bench", on_event) as session:
        project, engines = session.project, Engines(session.project.folders)
        names = [
            name
            for name in project.service_names
            if any(project.selects(host.name, name) and name in host.services for host in project.hosts.values())
        ]
        if len(names) != 1:
            raise bad_input(
                "usage", "bench measures one service", f"choose with -s among: {', '.join(names) or 'none'}"
            )
        # What the files are warned of is for `up` to say.
        session.findings = findings
        if not observe(session, lock=False):
            return None, None
        own = (step for step in deployed_steps(session, "none") if step.service == names[0])
        serving = [step for step in own if step.deployed and step.deployed.answering]
        step = next((one for one in serving if names[0] in project.hosts[one.host].services), None)
        if not step or not step.deployed or not step.deployed.probe or not step.old_release:
            findings.error("not-serving", f"no replica of {names[0]} answers", "deploy it with `infdeploy up`")
            return None, None
        service = project.hosts[step.host].services[step.service]
        release, facts = step.old_release, session.facts[step.host]
        if step.deployed.probe.get("pairing"):
            message = f"{step.service} is one side of a pair, and cannot generate alone"
            raise bad_input("no-tokens", message, "measure its gateway with --endpoint")
        if step.deployed.probe["task"] not in GENERATING:
            message = f"bench times tokens, and the readiness.task of {step.service} is {step.deployed.probe['task']}"
            raise bad_input("no-tokens", message, "measure a service that chats or completes")
        if for_card and cards.engine_of(service, release, engines)[0].name == CUSTOM:
            message = "a card names no program, and this engine has no role"
            findings.warn("card-incomplete", message, "give the service that deploys it an `executable`")
        if claims:
            _warn_of_hardware(
                claims, next((gpu for gpu in facts.gpus or () if gpu.index in release.gpus), None), findings
            )
        name = f"{step.host}: {step.name}"
        try:
            measured = session.call(step.host, step.name, calls.bench_replica, name=step.name, method=method)
        except HostFailure as failure:
            findings.extend([failure.at(name)])
            return name, None
        return name, (measured, cards.subject_of(service, release, facts, engines, measured) if for_card else None)


def _warn_of_hardware(claims: Claims, gpu: Gpu | None, findings: Findings) -> None:
    is_claimed = any(map(gpu.is_a, claims.gpu_types)) if gpu else not claims.gpu_types
    if not is_claimed:
        message = (
            f"the card is for {', '.join(claims.gpu_types) or 'a CPU'}, and this is {gpu.name if gpu else 'a CPU'}"
        )
        findings.warn("other-hardware", message, "its claims may not apply", claims.origin)


def _of_endpoint(
    endpoint: Endpoint, method: Method, for_card: bool, findings: Findings, on_event: OnEvent
) -> _Measured | None:
    target = _target(endpoint)

    def report(news: News) -> None:
        if news["kind"] == "progress":
            on_event(Event(target.address[0], "", news["phase"], news["detail"]))

    call = Call(report, threading.Event())
    listed = get_json(target, "/v1/models")
    models = [one for one in (listed.get("data") if isinstance(listed, dict) else None) or () if isinstance(one, dict)]
    model = next((one for one in models if endpoint.model in (None, one.get("id"))), {})
    target = target._replace(model=endpoint.model or str(model.get("id") or "default"))
    try:
        measured = measure(call, _with_task(target), method, Redactor([target.api_key or ""]))
    except HostError as error:
        fix = "name the variable that holds its key with --api-key-env" if "API key" in error.fix else error.fix
        findings.error(error.code, f"{endpoint.url}: {error.message}", fix)
        return None
    engine = endpoint.engine or measured["engine"]
    if for_card:
        unknown = [name for name, value in (("--engine", engine), ("--hardware", endpoint.hardware)) if not value]
        fix = "add them under `serving`" + (f", and pass {' and '.join(unknown)}" if unknown else "")
        findings.warn("card-incomplete", "an endpoint does not tell its flags, so the card has none", fix)
    version = cards.release_number(measured["version"]) if engine == measured["engine"] else None
    weights, hardware = str(model.get("root") or target.model), endpoint.hardware or "unknown"
    notes = ["Measured at an endpoint, which does not tell the engine's flags."]
    where = "at the client, network included"
    return measured, cards.Subject(weights, "endpoint", engine or CUSTOM, version, hardware, where, notes=notes)


def _target(endpoint: Endpoint) -> Target:
    try:
        url = urlsplit(endpoint.url if "://" in endpoint.url else f"http://{endpoint.url}")
        port = url.port or (443 if url.scheme == "https" else 80)
        is_plain = url.scheme in ("http", "https") and "@" not in url.netloc and not url.query
        if not url.hostname or not is_plain or not endpoint.url.isascii() or " " in endpoint.url:
            raise ValueError
    except ValueError:
        # It is not shown, as it may hold a password.
        fix = "write http://HOST:PORT, and give any key with --api-key-env"
        raise bad_input("bad-endpoint", "the endpoint is no plain URL", fix) from None
    key = (
        SecretSource(NOWHERE, env=endpoint.api_key_env).read(Vault(), as_header=True) if endpoint.api_key_env else None
    )
    prefix = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    tls = VERIFIED if url.scheme == "https" else None
    return Target((url.hostname, port), key, "chat", "", {"temperature": 0}, tls, prefix)


def _with_task(target: Target) -> Target:
    """Changes the task to completion if the server refuses to chat, as a base model has no chat template."""
    try:
        generate(target, "Say hello.", 1, 300)
    except Refused as refusal:
        return target._replace(task="completion") if refusal.status in (400, 404, 405) else target
    except HostError:
        pass
    return target


def _author() -> str:
    return os.environ.get("USER") or os.environ.get("LOGNAME") or "infdeploy"
