"""Reads the launches in a systemd unit and its drop-ins."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from infdeploy.findings import Origin, bad_input
from infdeploy.formats.placeholders import HOME_MARK
from infdeploy.importing.launch import Launch, with_home
from infdeploy.importing.readers.containers import ROLE_FIX
from infdeploy.importing.readers.env_files import interpolate, read_systemd_env
from infdeploy.importing.readers.following import Follower
from infdeploy.importing.unknowns import unset

_READ = ("ExecStart", "Environment", "EnvironmentFile", "User", "WorkingDirectory")
# What infdeploy's own units see to.
_NEEDLESS = re.compile(
    r"Type|Restart.*|Timeout.*|Standard.*|Syslog.*|Kill.*|Limit(NOFILE|MEMLOCK)|TasksMax|NoNewPrivileges|StartLimit.*|"
    r"PIDFile|RemainAfterExit|ExecStop|ExecReload|SuccessExitStatus"
)
_PIECE = re.compile(r"""(\s+)|'((?:\\.|[^'\\])*)'|"((?:\\.|[^"\\])*)"|((?:\\.|[^\s'"])+)|.""", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "s": " ", "\\": "\\", '"': '"', "'": "'", ";": ";"}


class _Line(NamedTuple):
    key: str
    value: str
    origin: Origin


def read_unit(text: str, origin: Origin, follower: Follower) -> list[Launch]:
    sources, file = follower.sources, origin.file
    lines = list(_service_lines(text, file))
    for drop_in in sorted(Path(f"{file}.d").glob("*.conf")) if file else ():
        lines += _service_lines(sources.read(drop_in), drop_in)
    name = file.name.partition(".service")[0] if file and ".service" in file.name else None
    instance = (name or "").partition("@")[2] or sources.given.get("INSTANCE", unset("INSTANCE"))
    specifiers = {"%": "%", "h": HOME_MARK, "i": instance, "I": instance, "E": "/etc", "S": "/var/lib", "t": "/run"}
    specifiers |= {"n": f"{name}.service", "N": str(name), "p": str(name).partition("@")[0], "u": unset("USER")}

    def every(key: str) -> list[_Line]:
        own = [line for line in lines if line.key == key]
        # An empty value clears those before it.
        return own[max((at + 1 for at, line in enumerate(own) if not line.value), default=0) :]

    def specified(text: str) -> str:
        return re.sub("%(.)", lambda found: specifiers.get(found[1], found[0]), text)

    around = Launch(origin, name=name, runtime="systemd")
    env: dict[str, str] = {}
    for line in every("Environment"):
        entries = (specified(word).partition("=") for word in _split(line))
        env |= {key: value for key, has_value, value in entries if has_value}
    for line in every("EnvironmentFile"):
        path = specified(line.value.removeprefix("-"))
        if found := sources.find(path, around):
            env |= read_systemd_env(sources.read(found))
        else:
            around = around.lacking(path, line.origin)
    for line in lines:
        is_tidying = line.key.startswith("Exec") and re.search(r"(docker|podman) (rm|stop|kill|pull) ", line.value)
        if line.key not in _READ and not _NEEDLESS.fullmatch(line.key) and not is_tidying:
            around = around.leaving(f"the unit's {line.key} has no key in a service", ROLE_FIX, line.origin)
    user, workdir = (specified(every(key)[-1].value) if every(key) else None for key in ("User", "WorkingDirectory"))
    variables = {"HOME": HOME_MARK, **sources.given, **env}
    around = replace(around, env=env, variables=variables, user=user, workdir=with_home((workdir or "/").lstrip("-")))
    return [
        launch
        for line in every("ExecStart")
        for launch in follower.command(
            _command([specified(word) for word in _split(line)], variables, line), replace(around, origin=line.origin)
        )
    ]


def _service_lines(text: str, file: Path | None) -> Iterator[_Line]:
    section, begun, first = "", "", 0
    for number, written in enumerate([*text.split("\n"), ""], 1):
        line = written.strip()
        if line.startswith(("#", ";")):
            continue
        first = first if begun else number
        if (len(line) - len(line.rstrip("\\"))) % 2:
            begun += f"{line[:-1]} "
            continue
        line, begun = begun + line, ""
        key, has_value, value = line.partition("=")
        if line.startswith("["):
            section = line
        elif section == "[Service]" and (has_value or line.startswith("-")):
            yield _Line(key.split()[0] if key.strip() else "=", value.strip(), Origin(file, first))


def _split(line: _Line) -> list[str]:
    def unescape(found: re.Match[str]) -> str:
        return chr(int(found[1][1:], 16)) if found[1][1:] else _ESCAPES.get(found[1], found[0])

    words: list[str | None] = [None]
    for piece in _PIECE.finditer(line.value):
        if piece.lastindex is None:
            raise bad_input("bad-quoting", f"a quote in {line.key} is never closed", "correct it", line.origin)
        if piece[1]:
            words.append(None)
        else:
            text = re.sub(r"\\(x[0-9a-fA-F]{2}|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|.)", unescape, piece[piece.lastindex])
            words[-1] = (words[-1] or "") + text
    return [word for word in words if word is not None]


def _command(words: list[str], variables: Mapping[str, str], line: _Line) -> list[str]:
    program = words[0].lstrip("-@:+!") if words else ""
    prefix = words[0].removesuffix(program) if words else ""
    arguments = words[1 + ("@" in prefix) :]
    if ":" in prefix:
        return [program, *arguments]
    # systemd leaves `${NAME:-default}` alone, which is of use only to a shell.
    is_shell = posixpath.basename(program) in ("sh", "bash")
    reference = re.compile(r"\$\$|\$\{\w+\}" + ("" if is_shell else r"|\$\{\w+:-[^}]*\}"), re.ASCII)
    argv = []
    for word in (program, *arguments):
        if whole := re.fullmatch(r"\$(\w+)", word, re.ASCII):
            argv += _split(line._replace(value=variables.get(whole[1], unset(whole[1]))))
        else:
            argv.append(reference.sub(lambda found: interpolate(found[0], variables), word))
    return argv
