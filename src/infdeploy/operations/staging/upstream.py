"""Questions to registries and hubs. A host asks for itself; where it has no route, the operator's machine does."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from infdeploy.engines.images import split_image
from infdeploy.hostside import calls
from infdeploy.hostside.downloads.client import PROXY_VARIABLES, UNREACHABLE
from infdeploy.hostside.downloads.hub import Hub
from infdeploy.hostside.downloads.registry import Registry
from infdeploy.hostside.shared.wire import HostError
from infdeploy.hostside.staging import models
from infdeploy.operations.session.session import Session
from infdeploy.planning.pins import Repository
from infdeploy.planning.rendering.replica import model_cache
from infdeploy.project.model import Service
from infdeploy.project.secrets import SecretSource
from infdeploy.sizing import SIZED_ENGINES
from infdeploy.ssh.errors import HostFailure

_HUB_VARIABLES = ("HF_ENDPOINT", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


class Upstream:
    """Each answer is fetched once for the whole fleet."""

    def __init__(self, session: Session, secrets: Mapping[SecretSource, str]) -> None:
        self._session, self._secrets = session, secrets
        self._answers: dict[Any, Any] = {}
        self._locks: defaultdict[Any, threading.Lock] = defaultdict(threading.Lock)

    def knows_secrets_of(self, service: Service) -> bool:
        return all(source in self._secrets for source in service.every_secret())

    def registry_login(self, service: Service) -> dict[str, str] | None:
        parts = vars(service.registry_login) if service.registry_login else {}
        login = {
            part: value if isinstance(value, str) else self._secrets.get(value, "") for part, value in parts.items()
        }
        return login or None

    def hub_env(self, service: Service, host: str | None = None) -> dict[str, str]:
        """For a host; without one, for this machine, which has its own proxies and is not the one kept offline."""
        given = service.server_env | {name: self._secrets.get(source, "") for name, source in service.secrets.items()}
        wanted = (*_HUB_VARIABLES, "HF_HUB_OFFLINE", *PROXY_VARIABLES) if host else _HUB_VARIABLES
        env = {name: value for name, value in given.items() if name.upper() in wanted and value}
        return {**env, "HF_HOME": self._cache(host, service)} if host else env

    def own_hub(self, service: Service) -> Hub:
        return models.hub_for(self.hub_env(service))

    def own_registry(self, host: str, service: Service) -> Registry:
        """With the host's word on whether this registry has to have a good certificate."""
        repository = _parts(service)[0]
        is_insecure = self._session.call(host, service.name, calls.is_insecure, repository=repository)
        return Registry(repository, self.registry_login(service), is_insecure)

    def image(self, host: str, service: Service, digest: str | None = None) -> dict[str, Any]:
        repository, tag, own_digest = _parts(service)
        reference = digest or own_digest or tag or ""
        architecture = self._session.facts[host].machine.architecture or ""
        question = {"repository": repository, "reference": reference, "architecture": architecture}
        described: dict[str, Any] = self._ask(
            ("image", *question.values()),
            lambda: self._session.call(
                host,
                service.name,
                calls.describe_image,
                repository,
                reference,
                architecture,
                auth=self.registry_login(service),
            ),
            lambda: self.own_registry(host, service).describe(reference, architecture),
        )
        self._answers.setdefault(("image", repository, described["digest"], architecture), described)
        return described

    def commit(self, host: str, service: Service, repository: Repository) -> str:
        commit: str = self._ask(
            ("commit", repository.reference),
            lambda: self._resolve_on(host, service, repository),
            lambda: self.own_hub(service).commit(repository.name, repository.revision),
        )
        return commit

    def reaches_hub(self, host: str, service: Service, repository: Repository) -> bool:
        try:
            self._resolve_on(host, service, repository)
        except HostFailure as failure:
            return failure.code != UNREACHABLE
        return True

    def model(self, host: str, service: Service, repository: Repository, commit: str | None) -> dict[str, Any]:
        """The model as hosts take it, with its `files` and `description`."""
        model = {
            "cache": self._cache(host, service),
            "repo": repository.name,
            "commit": commit,
            "load_format": repository.load_format,
            "is_sized": repository.is_the_model and is_described(service),
        }
        if commit is None:
            return {**model, "files": [], "description": None}
        contents = self._ask(
            ("model", service.name, repository, commit),
            lambda: self._session.call(
                host, service.name, calls.list_model, model=model, env=self.hub_env(service, host)
            ),
            lambda: models.inspect(self.own_hub(service), model),
        )
        return {**model, **contents}

    def _resolve_on(self, host: str, service: Service, repository: Repository) -> Any:
        env = self.hub_env(service, host)
        return self._once(
            ("resolve", host, repository.reference),
            lambda: self._session.call(
                host, service.name, calls.resolve_model, repository.name, repository.revision, env
            ),
        )

    def _cache(self, host: str, service: Service) -> str:
        return model_cache(service, self._session.project.hosts[host], self._session.facts[host])

    def _ask(self, key: Any, on_host: Callable[[], Any], here: Callable[[], Any]) -> Any:
        def ask() -> Any:
            try:
                return on_host()
            except HostFailure as failure:
                if failure.code != UNREACHABLE:
                    raise
            return here()

        return self._once(key, ask)

    def _once(self, key: Any, ask: Callable[[], Any]) -> Any:
        with self._locks[key]:
            if key not in self._answers:
                try:
                    self._answers[key] = ask()
                except HostError as error:
                    self._answers[key] = HostFailure(**error.to_json())
                except HostFailure as failure:
                    self._answers[key] = failure
        if isinstance(answer := self._answers[key], HostFailure):
            raise answer
        return answer


def is_described(service: Service) -> bool:
    """Tells whether the model's config is worth reading: for its size, or for its task."""
    return service.engine.name in SIZED_ENGINES or bool(service.engine.tasks.get("follows_model"))


def _parts(service: Service) -> tuple[str, str | None, str | None]:
    parts = split_image(service.image or "")
    assert parts
    return parts
