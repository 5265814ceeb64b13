"""Declares the options that commands share."""

from __future__ import annotations

import functools
import getpass
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated

import typer

from infdeploy.cli.running import Output
from infdeploy.project.fleet import Fleet


def _files_in(folder: str) -> Callable[[str], list[str]]:
    def complete(incomplete: str) -> list[str]:
        parent = incomplete[: incomplete.rfind("/") + 1]
        names = [path.name for path in Path(folder).glob("*")] if not parent else []
        names += [parent + path.name + "/" * path.is_dir() for path in Path(parent).glob("[!.]*")]
        return sorted(name for name in names if name.startswith(incomplete) and not name.endswith("_vars"))

    return complete


Inventory = Annotated[
    list[str] | None,
    typer.Option(
        "--inventory",
        "-i",
        metavar="PATH",
        help="A file or folder, also looked for under inventories/. Default: that of ansible.cfg.",
        autocompletion=_files_in("inventories"),
    ),
]
Playbook = Annotated[
    str | None,
    typer.Argument(
        metavar="[PLAYBOOK]",
        help="Default: the inventory's infdeploy_services, else playbooks/site.yml.",
        autocompletion=_files_in("playbooks"),
    ),
]
Files = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE]...", help="Templates; with -i, the playbook.", autocompletion=_files_in("templates")
    ),
]
Limit = Annotated[str | None, typer.Option("--limit", "-l", metavar="PATTERN", help="Act only on these hosts.")]
Services = Annotated[
    list[str] | None, typer.Option("--service", "-s", metavar="NAME", help="Act only on these services.")
]
ExtraVars = Annotated[
    list[str] | None, typer.Option("--extra-vars", "-e", metavar="NAME=VALUE", help="Also a mapping, or @FILE.")
]
Forks = Annotated[int | None, typer.Option("--forks", "-f", min=1, help="Hosts to work on at once. Default: all.")]
LongForks = Annotated[int | None, typer.Option("--forks", min=1, help="Hosts to connect to at once. Default: all.")]
Prune = Annotated[bool, typer.Option("--prune", help="Also remove services that these files no longer name.")]
Force = Annotated[
    bool, typer.Option("--force", help="Also set aside overrides and rebuild damaged records, keeping a copy.")
]
Refresh = Annotated[bool, typer.Option("--refresh", help="Move pins to where tags and branches point now.")]
Adopt = Annotated[bool, typer.Option("--adopt", help="Replace hand-run servers that hold new replicas' ports.")]
AcceptKeys = Annotated[
    bool,
    typer.Option("--accept-new-host-keys", help="Add unknown hosts to known_hosts. A changed key is still refused."),
]
SkipUnreachable = Annotated[bool, typer.Option("--skip-unreachable", help="Go on without such hosts, and exit 1.")]
Wait = Annotated[bool, typer.Option("--wait", help="If another run has locked a host, wait for it to end.")]
WaitTimeout = Annotated[int, typer.Option("--wait-timeout", min=1, metavar="SECONDS", help="The limit of --wait.")]
ReconnectTimeout = Annotated[
    int, typer.Option("--reconnect-timeout", min=0, metavar="SECONDS", help="How long to try to regain a lost host.")
]
Diff = Annotated[bool, typer.Option("--diff", help="In a plan, show how the hosts' files would change.")]
AskPass = Annotated[bool, typer.Option("--ask-pass", "-k", help="Ask for the SSH password.")]
AskBecomePass = Annotated[bool, typer.Option("--ask-become-pass", "-K", help="Ask for the sudo password.")]
User = Annotated[str | None, typer.Option("--user", "-u", metavar="NAME", help="Log in as this account.")]
PrivateKey = Annotated[str | None, typer.Option("--private-key", metavar="FILE", help="Log in with this key.")]
VaultPasswordFiles = Annotated[
    list[str] | None,
    typer.Option("--vault-password-file", metavar="FILE", help="Holds a password of Ansible Vault, or prints one."),
]
AskVaultPass = Annotated[bool, typer.Option("--ask-vault-pass", "-J", help="Ask for the password of Ansible Vault.")]
Dynamic = Annotated[bool, typer.Option("--dynamic", help="Have ansible-inventory run inventory scripts and plugins.")]
TakeOver = Annotated[bool, typer.Option("--take-over", help="Also change what another inventory has deployed.")]
Since = Annotated[str | None, typer.Option("--since", metavar="DURATION", help="Only this long back, as 24h or 30d.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Strict = Annotated[bool, typer.Option("--strict", help="Count warnings as errors.")]
Verbose = Annotated[int, typer.Option("--verbose", "-v", count=True, show_default=False, help="Show every step.")]


def output_options(as_json: AsJson = False, strict: Strict = False, verbose: Verbose = 0) -> Output:
    return Output(as_json, strict, verbose > 0)


def fleet_options(
    playbook: Playbook = None,
    inventory: Inventory = None,
    limit: Limit = None,
    service: Services = None,
    extra_vars: ExtraVars = None,
    forks: Forks = None,
    accept_new_host_keys: AcceptKeys = False,
    skip_unreachable: SkipUnreachable = False,
    wait: Wait = False,
    wait_timeout: WaitTimeout = 3600,
    reconnect_timeout: ReconnectTimeout = 120,
    ask_pass: AskPass = False,
    ask_become_pass: AskBecomePass = False,
    user: User = None,
    private_key: PrivateKey = None,
    vault_password_file: VaultPasswordFiles = None,
    ask_vault_pass: AskVaultPass = False,
    dynamic: Dynamic = False,
    take_over: TakeOver = False,
) -> Fleet:
    return Fleet(
        inventory or [],
        playbook,
        limit=limit,
        services=[name.strip() for names in service or () for name in names.split(",")],
        extra_vars=extra_vars or (),
        forks=forks,
        accept_new_host_keys=accept_new_host_keys,
        skip_unreachable=skip_unreachable,
        wait=wait_timeout if wait else 0,
        reconnect_timeout=reconnect_timeout,
        password=_ask("SSH password: ") if ask_pass else None,
        become_password=_ask("sudo password: ") if ask_become_pass else None,
        user=user,
        private_key=private_key,
        vault_password=_ask("Vault password: ") if ask_vault_pass else None,
        vault_password_files=vault_password_file or (),
        dynamic=dynamic,
        take_over=take_over,
    )


def _ask(prompt: str) -> str:
    return getpass.getpass(prompt) if sys.stdin.isatty() else sys.stdin.readline().rstrip("\r\n")


@functools.cache
def _parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function, eval_str=True).parameters


def with_shared_options(**replaced: object) -> Callable[[Callable[..., int]], Callable[..., int]]:
    """Turns a command's `fleet` and `output` parameters into the options that make them. `replaced` retypes some."""

    def decorate(command: Callable[..., int]) -> Callable[..., int]:
        own = _parameters(command)
        makers: dict[str, Callable[..., object]] = {"fleet": fleet_options, "output": output_options}
        groups = {name: _parameters(makers[name]) for name in makers if name in own}

        @functools.wraps(command)
        def wrapper(**given: object) -> int:
            made = {name: makers[name](**{key: given.pop(key) for key in group}) for name, group in groups.items()}
            return command(**made, **given)

        listed = [
            *groups.get("fleet", {}).values(),
            *(own[key] for key in own if key not in groups),
            *groups["output"].values(),
        ]
        parameters = [
            one.replace(kind=one.KEYWORD_ONLY, annotation=replaced.get(one.name, one.annotation)) for one in listed
        ]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {one.name: one.annotation for one in parameters}
        return wrapper

    return decorate
