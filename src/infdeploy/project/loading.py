"""Loads a whole project, and lists every problem in it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from infdeploy import inventory as inventories
from infdeploy.documents.reading import read_document
from infdeploy.documents.schema import check
from infdeploy.documents.tree import Items, Sealed, Table, Vaulted
from infdeploy.findings import BadInput, Finding, Findings, Origin, bad_input, did_you_mean, display_path
from infdeploy.project import doors, places
from infdeploy.project.acceptance import Acceptance, Subject
from infdeploy.project.ansible.repository import Repository
from infdeploy.project.engine_setup import report_blockers
from infdeploy.project.fleet import Fleet
from infdeploy.project.gateways import facing_gateways, read_gateway, with_pairs
from infdeploy.project.lock_file import read_lock
from infdeploy.project.model.gateway import Gateway
from infdeploy.project.model.host import Host
from infdeploy.project.model.project import Project
from infdeploy.project.model.service import Service
from infdeploy.project.nodes import with_named_nodes
from infdeploy.project.provenance import InventoryIdentity
from infdeploy.project.recipes.gpus import declared_gpus
from infdeploy.project.services import ServiceReader
from infdeploy.project.variables import Variables, is_jinja

# A service, with the placeholders that went into it.
_Result = tuple[dict[str, str | None], Service | None]


def load_project(
    fleet: Fleet, findings: Findings, prune: bool = False, is_only_checking: bool = False, runs_nothing: bool = False
) -> Project:
    """Loads the project, or raises `BadInput`. Only the hosts that a service names are read, unless pruning."""
    try:
        project = _Loader(fleet, Repository(fleet, findings, runs_nothing), prune, findings).load()
        findings.accept(project.acceptance.covers)
        report_blockers(project, is_only_checking, findings)
    except BadInput as error:
        findings.extend(error.findings)
    findings.raise_errors()
    return project


@dataclass
class _Declared:
    """Holds one service as it was written, and the hosts that it names."""

    keys: Table
    hosts: list[inventories.Host] = field(default_factory=list)
    # What reading it has reported.
    drawn: list[Finding] = field(default_factory=list)


class _Loader:
    def __init__(self, fleet: Fleet, repository: Repository, prune: bool, findings: Findings) -> None:
        self._fleet, self._prune, self._findings = fleet, prune, findings
        self._repository = repository
        self._sources, self._inventory = self._repository.sources, self._repository.load_inventory()
        self._variables: dict[str, Variables] = {}
        self._hosts: dict[str, Host | None] = {}
        self._gateways: dict[str, dict[str, Gateway]] = {}
        # Each front door on each of its hosts, with that host's variables filled in.
        self._doors: list[tuple[inventories.Host, Table]] = []

    def load(self) -> Project:
        entries = self._entries()
        source = Path(os.path.abspath(self._repository.playbook or self._sources[0]))
        folders = tuple(dict.fromkeys(map(places.project_folder, [source, *self._sources])))
        reader = ServiceReader(folders, self._findings)
        services: dict[str, dict[str, Service]] = {}
        names: dict[str, Origin] = {}
        entries = [self._match_hosts(declared) for declared in entries]
        plain = [declared for declared in entries if not doors.is_door(declared.keys)]
        for declared in (declared for declared in entries if doors.is_door(declared.keys)):
            self._note_door(declared, [str(one.keys.get("name")) for one in plain])
        for declared in plain:
            if self._doors_listing(declared) and "gateway" not in declared.keys:
                declared.keys.put("gateway", Table(declared.keys.origin), declared.keys.origin)
            with self._findings.copied_to(declared.drawn):
                on_hosts = self._read_gateways(declared, self._read_service(declared, reader))
            for host_name, service in on_hosts.items():
                services.setdefault(host_name, {})[service.name] = service
        for declared in entries:
            self._note_name(declared.keys, names)
        self._read_doors([service for own in services.values() for service in own.values()])

        limit = self._fleet.limit
        limited = self._inventory.select(limit, self._findings) if limit else list(self._inventory.hosts.values())
        for entry in limited if self._prune else ():
            self._host(entry)
        order = {name: index for index, name in enumerate(self._inventory.hosts)}
        hosts = {
            name: replace(host, services=services.get(name, {}), gateways=self._gateways.get(name, {}))
            for name, host in sorted(self._hosts.items(), key=lambda item: order.get(item[0], -1))
            if host
        }
        hosts = hosts if self._findings.errors_reported else with_pairs(hosts, self._findings)
        selected = frozenset(entry.name for entry in limited) if limit else frozenset(hosts)
        self._check_selection(selected, names)
        for host in hosts.values():
            self._check_runtimes(host)
        lock = read_lock(folders[0], self._findings)
        wanted = frozenset(self._fleet.services) or None
        return Project(
            source=source.relative_to(folders[0]).as_posix(),
            folders=folders,
            service_names=tuple(names),
            hosts=hosts,
            selected_hosts=selected,
            selected_services=wanted,
            prune=self._prune,
            lock=lock,
            vault=self._repository.vault,
            identity=InventoryIdentity(
                self._sources, self._inventory, folders[0], self._repository.load_other_inventory
            ),
            acceptance=Acceptance([_subject(declared, hosts) for declared in entries]),
        )

    def _entries(self) -> list[_Declared]:
        if self._repository.playbook is None:
            declarations = [one for one in self._inventory.declarations("infdeploy_services") if one.value]
            if declarations:
                return [entry for one in declarations for entry in self._listed(one.value, one.origin, one)]
            self._repository.playbook = places.default_playbook([*map(places.project_folder, self._sources), Path()])
            if self._repository.playbook is None:
                fix = "name a playbook, write playbooks/site.yml, or set infdeploy_services in the inventory"
                raise bad_input("no-services", "there are no services to deploy", fix, Origin(self._sources[0]))
            if any((self._repository.playbook.parent / name).is_dir() for name in ("group_vars", "host_vars")):
                self._inventory = self._repository.load_inventory()
        return self._listed(
            read_document(self._repository.playbook, self._findings), Origin(self._repository.playbook, 1), None
        )

    def _listed(self, services: object, origin: Origin, owner: inventories.Declaration | None) -> list[_Declared]:
        if isinstance(services, Sealed | Vaulted):
            message = "these services are encrypted, and would end up in releases, which are stored in the clear"
            self._findings.error("vault", message, "move them to a plain file, with `{var: NAME}` for secrets", origin)
            return []
        if not isinstance(services, Items):
            fix = "start each service with a dash: `- name: chat`"
            self._findings.error("not-a-playbook", "services are written as a list", fix, origin)
            return []
        entries = []
        for index, given in enumerate(services):
            if not isinstance(given, Table) or {"tasks", "roles", "import_playbook"} & given.keys():
                message = "this is an Ansible play, not a service" if isinstance(given, Table) else "this is no service"
                fix = "write a mapping with name, hosts and template, or name the file of services after the command"
                self._findings.error("not-a-service", message, fix, services.origin_of(index))
                continue
            entry = _Declared(Table(given.origin))
            entry.keys.overlay(given)
            if owner and "hosts" not in given:
                entry.keys.put("hosts", owner.owner, given.origin)
                entry.hosts = [self._inventory.hosts[name] for name in owner.hosts]
            entries.append(entry)
        return entries

    def _match_hosts(self, declared: _Declared) -> _Declared:
        keys, errors_before = declared.keys, self._findings.errors_reported
        # These hold for the whole fleet, so no one host's variables apply to them.
        for key in filter(keys.__contains__, ("name", "hosts", "accept")):
            keys[key] = Variables(None, None, Table(), self._repository.extra_vars).render(
                keys[key], keys.origin_of(key), self._findings
            )
        pattern = keys.get("hosts")
        if declared.hosts or not pattern or self._findings.errors_reported != errors_before:
            return declared
        patterns = [str(one) for one in pattern] if isinstance(pattern, list) else str(pattern)
        declared.hosts = self._inventory.select(patterns, self._findings, keys.origin_of("hosts"))
        if not declared.hosts and self._findings.errors_reported == errors_before:
            message = f"no host matches {pattern!r}, so {keys.get('name')} runs nowhere"
            self._findings.warn("no-hosts", message, "add hosts, or correct the pattern", keys.origin_of("hosts"))
        return declared

    def _read_service(self, declared: _Declared, reader: ServiceReader) -> dict[str, Service]:
        keys, findings = declared.keys, self._findings
        on_hosts: dict[str, Service] = {}
        seen: dict[str, list[_Result]] = {}
        for entry in declared.hosts:
            host, variables = self._host(entry), self._variables_of(entry)
            errors_before = findings.errors_reported
            rendered = variables.render(_without_gateway_settings(keys), keys.origin, findings)
            if host is None or findings.errors_reported != errors_before:
                continue
            alike = seen.setdefault(f"{host.runtime}{host.gpus}{rendered!r}{_spellings(rendered)}", [])
            service = _read_once(reader, rendered, host, variables, alike)
            if service:
                on_hosts[entry.name] = service
        if not seen:
            check(keys, "playbook", findings, origin=keys.origin, pointer="/$defs/service", skip=is_jinja)
        for key in ("replicas", "rollout", "nodes"):
            if len({getattr(service, key) for service in on_hosts.values()}) > 1:
                message = f"`{key}` holds for the whole service, and differs between its hosts"
                findings.error("differs-by-host", message, "give it one value", keys.origin_of(key))
        hosts = {name: host for name in on_hosts if (host := self._hosts[name])}
        return with_named_nodes(on_hosts, hosts, findings) if len(hosts) == len(declared.hosts) else on_hosts

    def _read_gateways(self, declared: _Declared, on_hosts: dict[str, Service]) -> dict[str, Service]:
        """Returns the service on each host as its gateways need it."""
        given, findings = declared.keys.get("gateway"), self._findings
        if not isinstance(given, Table) or not on_hosts:
            return on_hosts
        service = next(iter(on_hosts.values()))
        if len({one.api_keys for one in on_hosts.values()}) > 1:
            message = "with a gateway, `api_key` holds for the whole service, and it differs between its hosts"
            findings.error("differs-by-host", message, "give it one value", service.origin_of("api_key"))
        fronts = self._doors_listing(declared)
        is_public = not fronts or not doors.is_only_for_doors(given)
        for entry in self._gateway_hosts(declared, given, service) if is_public else ():
            self._add_gateway(entry, given, on_hosts, doors_there=())
        for name, listing in fronts.items():
            if service.name not in self._gateways.get(name, {}):
                self._add_gateway(self._inventory.hosts[name], given, on_hosts, listing)
            if gateway := self._gateways.get(name, {}).get(service.name):
                self._gateways[name][service.name] = replace(gateway, is_behind_door=True)
        hosts = {name: host for name, host in self._hosts.items() if host}
        in_front = [hosts[name] for name, own in self._gateways.items() if service.name in own]
        gateway_hosts = [host for host in in_front if not host.absent]
        return {name: facing_gateways(one, hosts[name], gateway_hosts, findings) for name, one in on_hosts.items()}

    def _gateway_hosts(self, declared: _Declared, given: Table, service: Service) -> list[inventories.Host]:
        entries, findings = declared.hosts, self._findings
        if "hosts" in given:
            named = _Declared(Table(given.origin))
            named.keys.put("name", f"the gateway of {service.name}", given.origin)
            named.keys.put("hosts", given["hosts"], given.origin_of("hosts"))
            entries = self._match_hosts(named).hosts
        if not entries:
            check(given, "playbook", findings, origin=given.origin, pointer="/$defs/gateway", skip=is_jinja)
            findings.error("no-hosts", f"{service.name} has no host for its gateway", "correct `hosts`", given.origin)
        return entries

    def _add_gateway(
        self, entry: inventories.Host, given: Table, on_hosts: Mapping[str, Service], doors_there: Sequence[Table]
    ) -> None:
        """Reads a service's gateway on one host. With `doors_there`, it is an inner one, for those doors alone."""
        findings, service = self._findings, next(iter(on_hosts.values()))
        host, errors_before = self._host(entry), findings.errors_reported
        keys = self._variables_of(entry).render(given, given.origin, findings)
        if host is None or findings.errors_reported != errors_before:
            return
        if doors_there:
            taken = {one.port for one in self._gateways.get(entry.name, {}).values()}
            keys = doors.inner_gateway_keys(keys, doors_there, doors.inner_port(service.name, host, taken))
        beside = on_hosts.get(entry.name)
        if gateway := read_gateway(keys, replace(host, runtime=(beside or host).runtime), service, findings):
            gateway = doors.as_inner(gateway, doors_there) if doors_there else gateway
            self._gateways.setdefault(entry.name, {})[service.name] = gateway

    def _note_door(self, declared: _Declared, services: Sequence[str]) -> None:
        given, findings = declared.keys, self._findings
        if not declared.hosts:
            check(given, "playbook", findings, origin=given.origin, pointer="/$defs/door", skip=is_jinja)
        for entry in declared.hosts:
            host, errors_before = self._host(entry), findings.errors_reported
            rendered = self._variables_of(entry).render(given, given.origin, findings)
            if host is None or findings.errors_reported != errors_before:
                continue
            if keys := check(rendered, "playbook", findings, origin=given.origin, pointer="/$defs/door"):
                doors.check_listed(keys, services, findings)
                self._doors.append((entry, keys))

    def _doors_listing(self, declared: _Declared) -> dict[str, list[Table]]:
        """Returns the doors that list this service, by their hosts."""
        listing: dict[str, list[Table]] = {}
        for entry, keys in self._doors:
            if str(declared.keys.get("name")) in keys["services"]:
                listing.setdefault(entry.name, []).append(keys)
        return listing

    def _read_doors(self, services: Sequence[Service]) -> None:
        by_name: dict[str, list[Service]] = {}
        for service in services if self._doors else ():
            by_name.setdefault(service.name, []).append(service)
        for entry, keys in self._doors:
            host, there = self._hosts[entry.name], self._gateways.setdefault(entry.name, {})
            assert host
            # It runs as the gateways behind it do, which follow the replicas on this host.
            runtime = next((one.runtime for one in there.values() if one.is_inner), host.runtime)
            if door := doors.read_door(keys, replace(host, runtime=runtime), by_name, there, self._findings):
                there[door.service] = door

    def _note_name(self, keys: Table, names: dict[str, Origin]) -> None:
        if "name" not in keys:
            return
        name, origin = keys.spellings.get("name", str(keys["name"])), keys.origin_of("name")
        if name in names:
            message = f'there is already a service "{name}", at {names[name]}'
            self._findings.error("duplicate-service", message, "rename one of them", origin)
        names[name] = origin

    def _variables_of(self, entry: inventories.Host) -> Variables:
        if entry.name not in self._variables:
            self._variables[entry.name] = self._repository.variables_of(entry, self._inventory)
        return self._variables[entry.name]

    def _host(self, entry: inventories.Host) -> Host | None:
        if entry.name not in self._hosts:
            self._hosts[entry.name] = self._repository.read_host(entry, self._variables_of(entry))
        return self._hosts[entry.name]

    def _check_selection(self, selected: frozenset[str], names: Mapping[str, Origin]) -> None:
        for name in self._fleet.services:
            if name not in names and not self._prune:
                source = display_path(self._repository.playbook or self._sources[0])
                self._findings.error("unknown-service", f'{source} has no service "{name}"', did_you_mean(name, names))
        if self._fleet.limit and selected.isdisjoint(self._hosts) and not self._findings.errors_reported:
            message = f"--limit {self._fleet.limit} leaves no host that has a service"
            self._findings.error("empty-limit", message, "correct the pattern")

    def _check_runtimes(self, host: Host) -> None:
        supervised = [service for service in host.services.values() if service.runtime == "supervisor"]
        if supervised and host.needs_root and not host.root:
            message = f"{host.name} mixes supervisor with a runtime that keeps its state elsewhere"
            fix = "use one runtime there, or set its infdeploy_root"
            self._findings.error("mixed-runtimes", message, fix, supervised[0].origin_of("runtime"))


def _subject(declared: _Declared, hosts: Mapping[str, Host]) -> Subject:
    name = str(declared.keys.get("name"))
    own = [host for host in hosts.values() if name in (*host.services, *host.gateways)]
    templates = {host.services[name].template.origin.file for host in own if name in host.services}
    return Subject.of(declared.keys, declared.drawn, templates, {host.name for host in own})


def _without_gateway_settings(keys: Table) -> Table:
    """Returns the keys with an empty `gateway`, whose settings take the variables of the gateway's own hosts."""
    if not isinstance(keys.get("gateway"), Table):
        return keys
    copy = Table(keys.origin)
    copy.overlay(keys)
    copy.put("gateway", Table(keys["gateway"].origin), keys.origin_of("gateway"))
    return copy


def _read_once(
    reader: ServiceReader, keys: Table, host: Host, variables: Variables, alike: list[_Result]
) -> Service | None:
    """Reads a service, or reuses the last reading of the same keys if its template's placeholders are the same too."""
    for filled, service in alike[-1:]:
        if all(variables.text(name) == text for name, text in filled.items()):
            return service
    used: dict[str, str | None] = {}

    def lookup(name: str) -> str | None:
        return used.setdefault(name, variables.text(name))

    alike.append((used, reader.read(keys, host.runtime, lookup, declared_gpus(host))))
    return alike[-1][1]


def _spellings(value: object) -> list[Any]:
    if not isinstance(value, Table | Items):
        return []
    return [value.spellings, *map(_spellings, value.values() if isinstance(value, Table) else value)]
