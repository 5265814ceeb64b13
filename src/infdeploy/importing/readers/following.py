"""Follows a command through sudo, `bash -c`, `docker run` and their like, to the server that it starts."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace

from infdeploy.findings import Origin
from infdeploy.hostside.shared.server_commands import CUSTOM, Command, is_python, option, recognise
from infdeploy.importing.launch import Launch
from infdeploy.importing.ray_serve import recognise_application
from infdeploy.importing.readers.containers import with_entrypoint
from infdeploy.importing.readers.docker_run import read_docker_run
from infdeploy.importing.shell.evaluation import Shell
from infdeploy.importing.shell.syntax import ASSIGNMENT
from infdeploy.importing.sources import Sources

# Each with its options that take a value, and the number of operands before the command.
_WRAPPERS: dict[str, tuple[Sequence[str], int]] = {
    **dict.fromkeys(("nohup", "setsid", "time", "tini", "dumb-init", "nvidia_entrypoint.sh"), ((), 0)),
    "exec": (("-a",), 0),
    "sudo": (("-u", "--user", "-g"), 0),
    "env": (("-u", "-C"), 0),
    "stdbuf": (("-o", "-e", "-i"), 0),
    "screen": (("-S", "-dmS", "-Logfile"), 0),
    "timeout": (("-k", "-s"), 1),
    "nice": (("-n",), 0),
    "numactl": (("-N", "-m", "-C", "-i", "--cpunodebind", "--membind", "--interleave"), 0),
    "taskset": ((), 1),
    "uv run": (("--with", "--python", "-p", "--project", "--directory", "--env-file", "--extra"), 0),
    "uvx": (("--with", "--from", "--python"), 0),
    **dict.fromkeys(("conda run", "mamba run", "micromamba run"), (("-n", "--name", "-p", "--prefix"), 0)),
    **dict.fromkeys(("poetry run", "pixi run", "pipenv run"), (("-e",), 0)),
    **dict.fromkeys(("tmux new", "tmux new-session"), (("-s", "-n", "-c"), 0)),
}
_SHELLS = ("sh", "bash", "dash", "zsh")
MODEL_FLAGS = ("--model", "--model-path", "--model_path", "--model-id", "--model_id", "--model-name", "--model_name")
_CLIENT = re.compile("bench|client|test|eval|curl|echo")


class Follower:
    """Finds the launches in a script, a container or a command. Each of them may lead to the others."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources

    def script(self, text: str, origin: Origin, around: Launch, arguments: Sequence[str]) -> list[Launch]:
        return Shell(self.sources, self.command, around, arguments or ["sh"]).run(text, origin)

    def contained(self, entrypoint: Sequence[str] | None, command: Sequence[str], inside: Launch) -> list[Launch]:
        assert inside.container
        image = inside.container.image
        return self.command(
            [*entrypoint, *command] if entrypoint is not None else with_entrypoint(image, command), inside
        )

    def command(self, argv: Sequence[str], around: Launch) -> list[Launch]:
        self.sources.count_step()
        if not argv:
            return []
        if known := recognise(argv) or recognise_application(argv):
            return [replace(around, argv=tuple(argv), command=known)]
        program = posixpath.basename(argv[0])
        for wrapper in filter(_WRAPPERS.__contains__, (program, " ".join([program, *argv[1:2]]))):
            return self._unwrap(wrapper, argv[len(wrapper.split()) :], around)
        if program in _SHELLS:
            return self._shell(argv[1:], around)
        if program in ("docker", "podman", "nerdctl", "nvidia-docker"):
            rest = argv[2:] if argv[1:2] in (["container"], ("container",)) else argv[1:]
            run = read_docker_run(rest[1:], around, self.sources) if rest and rest[0] in ("run", "create") else None
            return self.contained(*run) if run else []
        if "/" in argv[0] and (found := self.sources.script_at(argv[0], around)):
            return self.script(found[1], Origin(found[0], 1), around, [str(found[0].absolute()), *argv[1:]])
        return self._unknown(argv, around)

    def _unwrap(self, wrapper: str, words: Sequence[str], around: Launch) -> list[Launch]:
        valued, operands = _WRAPPERS[wrapper]
        at, env = 0, dict(around.env)
        while at < len(words) and (words[at].startswith("-") or ASSIGNMENT.match(words[at])):
            if not words[at].startswith("-"):
                env.update([words[at].partition("=")[::2]])
            at += 2 if words[at] in valued else 1
        options, command = words[:at], words[at + operands :]
        around = replace(around, env=env)
        if wrapper == "sudo":
            around = replace(around, user=option(options, "-u", "--user") or around.user)
        elif wrapper in ("nice", "numactl", "taskset"):
            around = around.leaving(f"the server ran under {wrapper}", "set that in the project's roles/systemd")
        elif wrapper.endswith(" run") or wrapper == "uvx":
            around = around.leaving(
                f"`{wrapper}` chose the program", "set `executable` to its full path, or use `install`"
            )
        if wrapper.startswith("tmux") and len(command) == 1:
            return self.script(command[0], around.origin, around, ())
        return self.command(command, around)

    def _shell(self, words: Sequence[str], around: Launch) -> list[Launch]:
        at, is_inline = 0, False
        while at < len(words) and words[at].startswith("-") and "\n" not in words[at]:
            is_inline |= bool(re.fullmatch(r"-\w*c\w*", words[at]))
            at += 2 if re.fullmatch(r"-\w*o", words[at]) else 1
        if at >= len(words):
            return []
        if is_inline:
            return self.script(words[at], around.origin, around, words[at + 1 :])
        file = self.sources.find(words[at], around)
        arguments = [str(file and file.absolute()), *words[at + 1 :]]
        return self.script(self.sources.read(file), Origin(file, 1), around, arguments) if file else []

    def _unknown(self, argv: Sequence[str], around: Launch) -> list[Launch]:
        """Takes an unknown program for a custom server, if it has a model and a port and no known engine was found."""
        first = next((at for at, word in enumerate(argv) if word.startswith("--")), 0)
        is_likely = first and option(argv, *MODEL_FLAGS) and option(argv, "--port")
        if not self.sources.takes_any_program or not is_likely or _CLIENT.search(" ".join(argv[:first])):
            return []
        title = " ".join(argv[: min(first, 3) if is_python(argv[0]) else 1])
        around = around.leaving(
            f"`{title}` is no engine that infdeploy knows", "check its custom template", code="guessed"
        )
        return [replace(around, argv=tuple(argv), command=Command(CUSTOM, 8000, 0, first))]
