"""infdeploy's operations as Fabric tasks, for a fabfile to import:

    from infdeploy.tasks import down, logs, plan, restart, up

Hosts come from the inventory, not from `fab -H`. A task prints what its command prints, and fails as that does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import fabric
from invoke.exceptions import Exit

from infdeploy.cli.commands import app

__all__ = [
    "command",
    "down",
    "history",
    "init",
    "inventory",
    "logs",
    "plan",
    "render",
    "restart",
    "rollback",
    "templates",
    "up",
    "validate",
]

_Function = TypeVar("_Function", bound=Callable[..., None])


def _task(function: _Function) -> _Function:
    repeatable = [name for name in ("service", "extra_vars") if name in function.__code__.co_varnames]
    # Invoke's own short flags would mean other things than the command's do.
    return cast(_Function, fabric.task(iterable=repeatable, auto_shortflags=False)(function))


def _run(command: str, given: dict[str, Any]) -> None:
    """Runs a command with a task's arguments as its options."""
    arguments, positional = command.split(), []
    for name, value in given.items():
        if name in ("playbook", "template", "words", "folder"):
            positional += [str(value)] if value else []
        elif name != "context" and value is not None and value is not False:
            flag = "--" + name.replace("_", "-")
            values = value if isinstance(value, list | tuple) else [value]
            arguments += [flag] if value is True else [f"{flag}={one}" for one in values]
    if status := app([*arguments, "--", *positional], prog_name="infdeploy", standalone_mode=False):
        raise Exit(code=status)


@_task
def init(context: Any, folder: str = ".") -> None:
    """Write a small working project."""
    _run("init", locals())


@_task
def validate(
    context: Any,
    inventory: str,
    playbook: str | None = None,
    extra_vars: Sequence[str] | None = None,
    strict: bool = False,
) -> None:
    """Check the whole project. Offline."""
    _run("validate", locals())


@_task
def render(
    context: Any,
    inventory: str,
    output: str,
    playbook: str | None = None,
    limit: str | None = None,
    service: Sequence[str] | None = None,
    extra_vars: Sequence[str] | None = None,
) -> None:
    """Preview each host's units and stacks. Offline."""
    _run("render", locals())


@_task
def inventory(context: Any, inventory: str, host: str | None = None) -> None:
    """Print the inventory as ansible-inventory does."""
    _run("inventory", locals())


@_task
def plan(
    context: Any,
    inventory: str,
    playbook: str | None = None,
    limit: str | None = None,
    service: Sequence[str] | None = None,
    extra_vars: Sequence[str] | None = None,
    prune: bool = False,
    exit_code: bool = False,
    diff: bool = False,
) -> None:
    """Show what up would change."""
    _run("plan", locals())


@_task
def up(
    context: Any,
    inventory: str,
    playbook: str | None = None,
    limit: str | None = None,
    service: Sequence[str] | None = None,
    extra_vars: Sequence[str] | None = None,
    prune: bool = False,
    skip_unreachable: bool = False,
    ask_become_pass: bool = False,
    wait: bool = False,
) -> None:
    """Make the fleet match the files."""
    _run("up", locals())


@_task
def down(
    context: Any,
    inventory: str,
    playbook: str | None = None,
    limit: str | None = None,
    service: Sequence[str] | None = None,
    extra_vars: Sequence[str] | None = None,
    yes: bool = False,
    wait: bool = False,
) -> None:
    """Stop and remove replicas."""
    _run("down", locals())


@_task
def restart(
    context: Any,
    inventory: str,
    playbook: str | None = None,
    limit: str | None = None,
    service: Sequence[str] | None = None,
    extra_vars: Sequence[str] | None = None,
    wait: bool = False,
) -> None:
    """Restart replicas, batch by batch."""
    _run("restart", locals())


@_task
def rollback(
    context: Any,
    inventory: str,
    playbook: str | None = None,
    limit: str | None = None,
    service: Sequence[str] | None = None,
    extra_vars: Sequence[str] | None = None,
    to: str | None = None,
    skip_unreachable: bool = False,
    wait: bool = False,
) -> None:
    """Take back the last change."""
    _run("rollback", locals())


@_task
def history(
    context: Any,
    inventory: str,
    playbook: str | None = None,
    limit: str | None = None,
    service: Sequence[str] | None = None,
    extra_vars: Sequence[str] | None = None,
    last: int = 20,
) -> None:
    """List who changed what."""
    _run("history", locals())


@_task
def logs(
    context: Any,
    inventory: str,
    playbook: str | None = None,
    limit: str | None = None,
    service: Sequence[str] | None = None,
    extra_vars: Sequence[str] | None = None,
    lines: int = 100,
    follow: bool = False,
) -> None:
    """Print the replicas' logs."""
    _run("logs", locals())


@_task
def command(
    context: Any, template: str, engine_version: str | None = None, extra_vars: Sequence[str] | None = None
) -> None:
    """Print the engine's start command. Offline."""
    _run("command", locals())


@_task
def templates(
    context: Any, words: str = "", model: str | None = None, engine: str | None = None, hardware: str | None = None
) -> None:
    """List or search the templates. Offline."""
    _run("templates search", locals())
