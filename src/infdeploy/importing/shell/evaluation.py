"""Follows a script as a shell with no arguments and an empty environment would, and runs nothing."""

from __future__ import annotations

import contextlib
import fnmatch
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from infdeploy.findings import Origin, bad_input
from infdeploy.formats.placeholders import HOME_MARK
from infdeploy.importing.launch import Launch
from infdeploy.importing.shell.logic import decide, printed_by
from infdeploy.importing.shell.syntax import ASSIGNMENT, Node, ShellSyntaxError, parse_script
from infdeploy.importing.shell.words import Scope
from infdeploy.importing.sources import Sources
from infdeploy.importing.unknowns import computed, is_computed, unset, without_unset

Follow = Callable[[Sequence[str], Launch], list[Launch]]
# Whether a command succeeds, and whether that is certain.
_Verdict = tuple[bool, bool]
_SUCCESS, _PRESUMED = (True, True), (True, False)
_LAUNCHERS = ("docker", "pip", "conda", "sudo", "uv", "bash", "sh", "python", "python3", "nohup")
_DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
# What only looks, talks, waits or tidies up is no loss.
_IDLE = re.compile(
    r"echo|printf|sleep|wait|trap|read|cat|tee|tail|head|grep|awk|sed|cut|tr|wc|sort|date|ls|ps|pgrep|p?kill|lsof|ss|"
    r"which|type|hash|nvidia-smi|mkdir|touch|clear|disown|shopt|getopts|dirname|basename|pwd|seq|jq|id|hostname|command|"
    r"break|continue|let|mapfile|deactivate|netstat|xargs|du|df|free|find|realpath|readlink|ulimit"
)
_MOST_TURNS = 256


class _Leave(Exception):
    """Unwinds a `return` or, with `for_good`, the end of the script."""

    def __init__(self, for_good: bool, verdict: _Verdict = _SUCCESS) -> None:
        self.for_good, self.verdict = for_good, verdict


class Shell:
    """Evaluates one script, and hands each command that is not built in to `follow`."""

    def __init__(self, sources: Sources, follow: Follow, around: Launch, arguments: Sequence[str]) -> None:
        self._sources, self._follow, self._around = sources, follow, around
        self._scope = Scope(self._output_of)
        self._scope.arguments = arguments
        given = {} if around.container else sources.given
        start = {"HOME": "/root" if around.container else HOME_MARK, "PWD": around.workdir or unset("PWD")}
        for name, value in {**start, "BASH_SOURCE": arguments[0], **given, **around.env}.items():
            self._scope.put(name, value)
        self._exported, self._exports_all = set(around.env), False
        self._functions: dict[str, Node] = {}
        self._found: list[Launch] = []
        self._printed: list[str] | None = None
        self._origin, self._guesses = around.origin, frozenset[int]()

    def run(self, text: str, origin: Origin) -> list[Launch]:
        with contextlib.suppress(_Leave):
            self._script(text, origin)
        return [replace(one, left=(*one.left, *self._around.left)) for one in self._found]

    def _script(self, text: str, origin: Origin) -> None:
        outer, self._origin = self._origin, origin
        try:
            self._run(parse_script(text, origin.line or 1))
        except ShellSyntaxError as error:
            fix = "correct it, or paste the server's command alone"
            raise bad_input(
                "syntax", f"this is no shell script: {error}", fix, Origin(origin.file, error.line)
            ) from None
        finally:
            self._origin = outer

    def _run(self, node: Node) -> _Verdict:
        self._sources.count_step()
        verdict = _SUCCESS
        match node.kind:
            case "command":
                self._origin = Origin(self._origin.file, node.line)
                return self._command(node.words)
            case "all":
                for part in node.parts:
                    verdict = self._run(part)
            case "!":
                holds, is_certain = self._run(node.parts[0])
                return not holds, is_certain
            case "&&" | "||":
                verdict = self._run(node.parts[0])
                skip = Node("all", node.line)
                goes_on = verdict[0] == (node.kind == "&&")
                # `cd there && serve` is no choice between two servers.
                is_test = {"[", "[[", "test"} & {word for part in node.parts[0].walk() for word in part.words[:1]}
                result = self._choose(node, [node.parts[1], skip], int(not goes_on), verdict[1] or not is_test)
                return (result[0], result[1] and verdict[1]) if goes_on else verdict
            case "|" | "subshell":
                return self._apart(node)
            case "function":
                self._functions[node.words[0]] = node.parts[0]
            case "if":
                return self._if(node)
            case "case":
                subject = self._scope.text(node.words[0])
                plain = without_unset(subject)
                matches = [
                    any(fnmatch.fnmatchcase(plain, self._scope.text(w)) for w in arm.words) for arm in node.parts
                ]
                bodies = [*(arm.parts[0] for arm in node.parts), Node("all", node.line)]
                return self._choose(node, bodies, [*matches, True].index(True), not is_computed(subject))
            case "while":
                # One turn shows what a loop that restarts a server starts.
                enters = self._run(node.parts[0]) == _SUCCESS
                self._choose(node, [node.parts[1], Node("all", node.line)], int(not enters), True)
            case "for":
                for name, item in self._turns(node.words):
                    self._scope.put(name, item)
                    self._run(node.parts[0])
        return verdict

    def _if(self, node: Node) -> _Verdict:
        conditions, bodies = node.parts[: len(node.parts) // 2 * 2 : 2], list(node.parts[1::2])
        bodies.append(node.parts[-1] if len(node.parts) % 2 else Node("all", node.line))
        chosen, is_certain = len(conditions), True
        for at, condition in enumerate(conditions):
            holds, is_known = self._run(condition)
            is_certain &= is_known
            if holds:
                chosen = at
                break
        return self._choose(node, bodies, chosen, is_certain)

    def _choose(self, node: Node, bodies: Sequence[Node], chosen: int, is_certain: bool) -> _Verdict:
        """Runs the chosen branch. If the choice was a guess, it marks what the branches assign as doubtful."""
        found, outer = len(self._found), self._guesses
        if not is_certain:
            self._guesses |= {node.line}
        try:
            verdict = self._run(bodies[chosen])
            # Such as `start)` in a script that was given no argument.
            self._guesses |= {node.line}
            for body in bodies if self._sources.explores else ():
                if len(self._found) == found and body is not bodies[chosen]:
                    self._apart(Node("subshell", node.line, parts=(body,)))
        finally:
            self._guesses = outer
        for word in () if is_certain else (word for body in bodies for one in body.walk() for word in one.words):
            if assigned := ASSIGNMENT.match(word):
                self._scope.doubts[assigned[1]] = self._scope.doubts.get(assigned[1], frozenset()) | {node.line}
        return verdict

    def _turns(self, words: Sequence[str]) -> Iterator[tuple[str, str]]:
        counted = re.fullmatch(r"\(\(\s*(\w+)\s*=([^;]*);([^;]*);[^;]*\+\+[^;]*\)\)", words[0] if words else "")
        if counted:
            first = self._scope.number(counted[2]) or 0
            for number in range(first, first + _MOST_TURNS):
                self._scope.put(counted[1], str(number))
                if not self._scope.number(counted[3]):
                    return
                yield counted[1], str(number)
        elif words:
            items = [item for word in words[2:] for item in self._scope.fields(word)]
            yield from ((words[0], item) for item in (items if words[1:] else self._scope.arguments[1:])[:_MOST_TURNS])

    def _apart(self, node: Node) -> _Verdict:
        """Runs each part as a subshell, whose variables and working folder end with it."""
        verdict, scope = _SUCCESS, self._scope
        for part in node.parts:
            saved = dict(scope.values), scope.arguments, set(self._exported), self._around.workdir
            with contextlib.suppress(_Leave):
                verdict = self._run(part)
            scope.values, scope.arguments, self._exported, workdir = saved
            self._around = replace(self._around, workdir=workdir)
        if node.kind == "|" and self._printed is not None:
            self._printed[:] = [computed("OUTPUT_OF_pipe")]
        return verdict

    def _output_of(self, text: str) -> str:
        outer = self._printed, self._origin, set(self._scope.doubted)
        printed = self._printed = []
        try:
            self._apart(Node("subshell", 0, parts=(parse_script(text, self._origin.line or 1),)))
        except ShellSyntaxError:
            printed.append(computed("OUTPUT_OF_sh"))
        self._printed, self._origin = outer[:2]
        self._scope.doubted |= outer[2]
        return next(filter(is_computed, printed), "\n".join(printed))

    def _command(self, words: Sequence[str]) -> _Verdict:
        scope = self._scope
        scope.doubted = set()
        count = next((at for at, word in enumerate(words) if not ASSIGNMENT.match(word)), len(words))
        if count == len(words) or words[count] in _DECLARATIONS:
            return self._declare(words)
        if words[count].startswith("(("):
            number = scope.number(words[count][2:-2])
            return number != 0, number is not None
        if words[count] == "[[":
            holds, is_certain = decide([scope.text(word) for word in words[count + 1 :]], has_patterns=True)
            return holds, is_certain and not scope.doubted
        argv = [field for word in words[count:] for field in scope.fields(word)]
        before = dict(scope.values)
        names = set(map(scope.assign, words[:count]))
        own, self._exported = names - self._exported, self._exported | names
        try:
            return self._call(argv) if argv else _SUCCESS
        finally:
            self._exported -= own
            scope.values = {name: one for name, one in scope.values.items() if name not in names}
            scope.values |= {name: before[name] for name in names & before.keys()}

    def _declare(self, words: Sequence[str]) -> _Verdict:
        exports = "export" in words or "-x" in words or self._exports_all
        for word in words:
            # `export $(cat .env | xargs)` is how many scripts read that file.
            if words[0] == "export" and (listed := re.match(r'"?\$\(.*?([\w./-]*\.env[\w.-]*)', word)):
                self._source(listed[1], exports_all=True)
            elif ASSIGNMENT.match(word):
                name = self._scope.assign(word)
                if exports:
                    self._exported.add(name)
            elif exports:
                for field in self._scope.fields(word):
                    name, has_value, value = field.partition("=")
                    if has_value:
                        self._scope.put(name, value)
                    self._exported.add(name)
        return _SUCCESS

    def _call(self, argv: list[str]) -> _Verdict:
        scope = self._scope
        match argv:
            case [name, *rest] if name in self._functions:
                return self._function(self._functions[name], rest)
            case ["true" | ":" | "false" as name, *_]:
                return name != "false", True
            case ["[", *rest, "]"] | ["test", *rest]:
                holds, is_certain = decide(rest, has_patterns=False)
                return holds, is_certain and not scope.doubted
            case ["return", *rest]:
                raise _Leave(False, (rest in ([], ["0"]), not self._guesses))
            case ["exit", *_]:
                # Before any server, it is a guard that missed something which the real host has.
                if self._found:
                    raise _Leave(True)
            case ["cd" | "pushd", *_, folder]:
                self._around = replace(self._around, workdir=self._around.absolute(folder))
                scope.put("PWD", self._around.workdir or "")
            case ["set", *rest]:
                self._exports_all = _exports_all(rest, self._exports_all)
                scope.arguments = [scope.arguments[0], *rest[1:]] if rest[:1] == ["--"] else scope.arguments
            case ["shift", *rest]:
                scope.arguments = [scope.arguments[0], *scope.arguments[1 + (scope.number("".join(rest)) or 1) :]]
            case ["unset", *names]:
                scope.values = {name: one for name, one in scope.values.items() if name not in names}
            case ["read" | "mapfile" | "readarray", *rest] if rest:
                scope.put(rest[-1], computed(rest[-1]))
                return _PRESUMED
            case ["eval", *rest]:
                self._script(" ".join(rest), self._origin)
            case ["source" | ".", path, *_]:
                self._source(path)
            case _:
                return self._program(argv)
        return _SUCCESS

    def _function(self, body: Node, arguments: Sequence[str]) -> _Verdict:
        outer, self._scope.arguments = self._scope.arguments, [self._scope.arguments[0], *arguments]
        try:
            return self._run(body)
        except _Leave as leave:
            if leave.for_good:
                raise
            return leave.verdict
        finally:
            self._scope.arguments = outer

    def _source(self, path: str, exports_all: bool = False) -> None:
        if path.endswith("bin/activate"):
            self._scope.put("VIRTUAL_ENV", posixpath.dirname(posixpath.dirname(self._around.absolute(path))))
            self._exported.add("VIRTUAL_ENV")
        elif file := self._sources.find(path, self._around):
            outer, self._exports_all = self._exports_all, self._exports_all or exports_all
            with contextlib.suppress(_Leave):
                self._script(self._sources.read(file), Origin(file, 1))
            self._exports_all = outer
        else:
            self._around = self._around.lacking(path, self._origin)

    def _program(self, argv: list[str]) -> _Verdict:
        scope = self._scope
        values = {name: value for name in scope.values if (value := scope.get(name)) is not None}
        env = {name: value for name, value in values.items() if name in self._exported}
        variables = {**self._around.variables, **values}
        here = replace(self._around, origin=self._origin, env=env, variables=variables, left=())
        for line in sorted(scope.doubted.union(self._guesses, *(scope.doubts.get(name, ()) for name in env))):
            message = "only the host could decide this condition, so a branch was guessed"
            here = here.leaving(message, "check what it sets", Origin(self._origin.file, line), "guessed")
        found = self._follow(argv, here)
        self._found += found
        if found and argv[0] == "exec":
            raise _Leave(True)
        printed = printed_by(argv, self._around.workdir)
        if self._printed is not None:
            self._printed.append(computed(f"OUTPUT_OF_{posixpath.basename(argv[0])}") if printed is None else printed)
        elif argv[0].startswith("-"):
            message = f"the command ends before {argv[0].partition('=')[0]}, so it never gets that or what follows"
            self._leave(message, "mend the line's `\\`, which a comment or an empty line breaks")
        elif not found and not _IDLE.fullmatch(argv[0]) and argv != ["exec"]:
            # Its arguments may be secret.
            title = " ".join(argv[: 2 if argv[0] in _LAUNCHERS else 1]).partition("=")[0]
            self._leave(f"the script also runs `{title}`", "do that on the hosts yourself, if it is still needed")
        return _PRESUMED if printed is None else _SUCCESS

    def _leave(self, what: str, fix: str) -> None:
        self._around = self._around.leaving(what, fix, self._origin)


def _exports_all(options: Sequence[str], so_far: bool) -> bool:
    for word, following in zip(options, [*options[1:], ""], strict=False):
        if re.fullmatch(r"[-+]\w*a\w*", word) or following == "allexport":
            so_far = word[0] == "-"
    return so_far
