"""Settles how groups nest: no cycles, everything under `all`, and the order in which groups' variables apply."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from infdeploy.documents.text import quoted
from infdeploy.inventory.draft import Draft


def settle(draft: Draft) -> None:
    """Completes the draft once every source is read."""
    _break_cycles(draft)
    nested = {child for group in draft.groups.values() for child in group.children}
    for name, group in draft.groups.items():
        if name != "all" and name not in nested:
            draft.add_child("all", name, group.origin)
        if name in draft.hosts:
            message = f"{quoted(name)} is both a host and a group"
            draft.findings.warn("name-clash", message, "rename one of them", draft.hosts[name].origin)

    grouped = {host for name, group in draft.groups.items() if name not in ("all", "ungrouped") for host in group.hosts}
    ungrouped = draft.groups["ungrouped"]
    ungrouped.hosts = dict.fromkeys(host for host in [*ungrouped.hosts, *draft.hosts] if host not in grouped)


def members(draft: Draft) -> dict[str, tuple[str, ...]]:
    """Returns the hosts of each group: its own, then those of its descendants, level by level."""
    found = {}
    for name in draft.groups:
        family = _reachable(name, lambda group: draft.groups[group].children)
        found[name] = tuple(dict.fromkeys(host for group in family for host in draft.groups[group].hosts))
    return found


def by_precedence(draft: Draft) -> list[str]:
    """Returns the groups' names, weakest first: by their longest path from `all`, then priority, then name."""
    depths = dict.fromkeys(draft.groups, 0)
    for name in reversed(_children_first(draft)):
        for child in draft.groups[name].children:
            depths[child] = max(depths[child], depths[name] + 1)
    return sorted(draft.groups, key=lambda name: (depths[name], draft.groups[name].priority, name))


def _reachable(start: str, neighbours: Callable[[str], Iterable[str]]) -> list[str]:
    found, seen = [start], {start}
    for name in found:
        unseen = [each for each in neighbours(name) if each not in seen]
        seen.update(unseen)
        found += unseen
    return found


def _break_cycles(draft: Draft) -> None:
    position = {name: index for index, name in enumerate(_children_first(draft))}
    for name, group in draft.groups.items():
        # Only an edge back to an ancestor leads to a group that is not finished earlier.
        for child in [child for child in group.children if child == "all" or position[child] >= position[name]]:
            message = f"group {quoted(name)} has the child {quoted(child)}, which contains it"
            draft.findings.error("group-cycle", message, "remove this child", group.children.pop(child))


def _children_first(draft: Draft) -> list[str]:
    """Returns the groups' names, each after its children. It does not recurse, as INI groups can nest to any depth."""
    finished: list[str] = []
    seen: set[str] = set()
    stack = [("", iter(draft.groups))]
    while stack:
        name, children = stack[-1]
        child = next((each for each in children if each not in seen), None)
        if child is None:
            finished.append(name)
            stack.pop()
        else:
            seen.add(child)
            stack.append((child, iter(draft.groups[child].children)))
    return finished[:-1]
