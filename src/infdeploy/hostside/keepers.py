"""What would start a bare process again once it has been stopped, and cannot be asked not to."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Iterator

from . import discovery, processes
from .recognising import recognise

_KEEPERS = re.compile(r"supervisord|PM2|runsv|s6-supervise|llama-swap|circusd|slurmstepd")
_SHELL = re.compile(r"(ba|da|k|z)?sh")
_ENDLESS = re.compile(r"while\s+(true|:|sleep\s+\S+|\[\s+(1|true)\s+\])|until\s+false|for\s+ever")
# These may name a server, and start none.
_BYSTANDER = re.compile(r"(echo|printf|logger|pgrep|pidof|pkill|grep|tee|tail|curl|test|\[+)\s")
_KEYWORDS = re.compile(r"^((do|then|else|if|[!{(])\s+)*")
_LARGEST_SCRIPT = 1 << 20


def keeper_of(pid: int) -> str | None:
    table, argv = processes.table(), discovery.argv_of(pid)
    command = recognise(argv)
    names = [command.module or argv[command.program]] if command else []
    # It may be behind scripts.
    while (pid := table.get(pid, (0, ""))[0]) in table:
        if _KEEPERS.match(table[pid][1]):
            return table[pid][1]
        argv = discovery.argv_of(pid)
        if not argv or not _SHELL.fullmatch(os.path.basename(argv[0])):
            break
        path, text = _script(pid, argv)
        if repeats(text, names):
            return f"a loop in {path or 'its shell'} (process {pid})"
        names += filter(None, [path])
    return None


def repeats(script: str, programs: list[str]) -> bool:
    """Whether a loop that never ends runs one of these programs, or a command that is held in a variable."""
    names = {os.path.basename(one) for one in programs}

    def is_start(command: str) -> bool:
        words = [word.strip("\"'") for word in command.split()]
        is_named = not names.isdisjoint(map(os.path.basename, words))
        return bool(words) and (words[0].startswith("$") or is_named) and not _BYSTANDER.match(command)

    loops: list[bool] = []
    for command in _commands(script):
        if command.startswith("until ") and is_start(_KEYWORDS.sub("", command[len("until ") :].strip())):
            return True
        if re.match(r"(while|until|for)\s", command):
            loops.append(bool(_ENDLESS.fullmatch(command)))
        elif re.match(r"done\b", command):
            del loops[-1:]
        elif any(loops) and is_start(command):
            return True
    return False


def _commands(script: str) -> Iterator[str]:
    plain = re.sub(r"(^|\s)#.*", "", script, flags=re.MULTILINE).replace("\\\n", " ")
    plain = re.sub(r"for\s*\(\(\s*;\s*;\s*\)\)", "for ever", plain)
    return (_KEYWORDS.sub("", part.strip()) for part in re.split(r"[;\n|&]", plain))


def _script(pid: int, argv: list[str]) -> tuple[str | None, str]:
    """A shell's file, if it has one, and its text. What was typed at a prompt cannot be had."""
    at = next((at for at, word in enumerate(argv) if at and not word.startswith("-")), None)
    if at is None:
        return None, ""
    if any(re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in argv[1:at]):
        return None, argv[at]
    # The script may have left its folder since, but bash holds it open as 255 and dash as 10.
    for path in (os.path.join(f"/proc/{pid}/cwd", argv[at]), f"/proc/{pid}/fd/255", f"/proc/{pid}/fd/10"):
        if os.path.isfile(path):
            with contextlib.suppress(OSError), open(path, errors="replace") as stream:
                return argv[at], stream.read(_LARGEST_SCRIPT)
    return argv[at], ""
