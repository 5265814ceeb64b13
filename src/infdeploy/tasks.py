"""Offers infdeploy's commands as Fabric tasks, for a fabfile to import:

    from infdeploy.tasks import down, logs, plan, restart, up

A task has its command's options, prints what that prints, and fails as that does. Hosts come from the inventory, not
from `fab -H`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import fabric
import typer
from invoke.exceptions import Exit

from infdeploy.cli.commands import app

_TOP_COMMAND = typer.main.get_command(app)


def _task(*path: str) -> Callable[..., None]:
    command: Any = _TOP_COMMAND
    for word in path:
        command = command.commands[word]
    # First, so that `up(context, "prod.yml")` and `fit(context, "chat.json")` read well.
    first = "template" if path == ("fit",) else "inventory"
    options = dict(sorted(((_keyword(one), one) for one in command.params), key=lambda item: item[0] != first))
    repeatable = [name for name, one in options.items() if one.multiple and name != "inventory"]
    by_name = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [
            inspect.Parameter("fabric_context", by_name),
            *(
                inspect.Parameter(name, by_name, default=False if _is_switch(one) else None)
                for name, one in options.items()
            ),
        ]
    )

    def run(*arguments: object, **keywords: object) -> None:
        flags, positional = [], []
        for name, value in list(signature.bind(*arguments, **keywords).arguments.items())[1:]:
            if value is None or value is False:
                continue
            values = value if isinstance(value, list | tuple) else [value]
            if options[name].param_type_name == "argument":
                positional += [str(one) for one in values]
            else:
                flag = "--" + name.replace("_", "-")
                flags += [flag if one is True else f"{flag}={one}" for one in values]
        if status := app([*path, *flags, "--", *positional], prog_name="infdeploy", standalone_mode=False):
            raise Exit(code=status)

    run.__name__, run.__doc__ = "_".join(path), command.help
    run.__signature__ = signature  # type: ignore[attr-defined]
    # Invoke's own short flags would mean other things than the command's do.
    task: Callable[..., None] = fabric.task(iterable=repeatable, auto_shortflags=False)(run)
    return task


def _keyword(option: Any) -> str:
    return str(max(option.opts, key=len)).lstrip("-").replace("-", "_")


def _is_switch(option: object) -> bool:
    return bool(getattr(option, "is_flag", False) or getattr(option, "count", False))


bench = _task("bench")
command = _task("command")
down = _task("down")
drift = _task("drift")
fit = _task("fit")
gc = _task("gc")
health = _task("health")
history = _task("history")
import_servers = _task("import")
init = _task("init")
inventory = _task("inventory")
lock = _task("lock")
logs = _task("logs")
maintain = _task("maintain")
plan = _task("plan")
render = _task("render")
restart = _task("restart")
rollback = _task("rollback")
status = _task("status")
templates_info = _task("templates", "info")
templates_list = _task("templates", "list")
templates_search = _task("templates", "search")
up = _task("up")
usage = _task("usage")
validate = _task("validate")
