"""Asks registries and hubs. A host asks for itself; where it has no route, the operator's machine does."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Generic, TypeVar

from infdeploy.engines.images import split_image
from infdeploy.hostside import calls
from infdeploy.hostside.shared.addresses import PROXY_VARIABLES
from infdeploy.hostside.shared.wire import UNREACHABLE, HostError
from infdeploy.operations.reports.results import Event
from infdeploy.operations.session.session import Session
from infdeploy.planning.pins import Repository
from infdeploy.planning.rendering.replica import model_cache
from infdeploy.project.model.service import Service
from infdeploy.project.secrets import SecretSource
from infdeploy.sizing import SIZED_ENGINES
from infdeploy.ssh.errors import HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.clients import Hub, Patience, Registry
    from infdeploy.hostside.shared.messages import Failure
    from infdeploy.hostside.shared.shapes.supplies import Model, ModelContents, ModelName, RegistryImage, RegistryLogin

Answer = TypeVar("Answer")
_HUB_VARIABLES = ("HF_ENDPOINT", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


class _Answers(Generic[Answer]):
    """Remembers the answer to each question, or its failure. Threads with the same question wait for the first."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Answer | HostFailure] = {}
        self._locks: defaultdict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    def get(self, question: Hashable, ask: Callable[[], Answer]) -> Answer:
        with self._locks[question]:
            if question not in self._known:
                try:
                    self._known[question] = ask()
                except HostError as error:
                    self._known[question] = HostFailure(**error.to_json())
                except HostFailure as failure:
                    self._known[question] = failure
        answer = self._known[question]
        if isinstance(answer, HostFailure):
            raise answer
        return answer

    def add(self, question: Hashable, answer: Answer) -> None:
        self._known.setdefault(question, answer)


class Upstream:
    """Asks registries and hubs, once for the whole fleet.

    It imports `hostside.clients` only where this machine has to ask, since a run with nothing to change never does.
    """

    def __init__(self, session: Session, secrets: Mapping[SecretSource, str]) -> None:
        self._session, self._secrets = session, secrets
        self._images: _Answers[RegistryImage] = _Answers()
        self._commits: _Answers[str] = _Answers()
        self._commits_by_host: _Answers[str] = _Answers()
        self._contents: _Answers[ModelContents] = _Answers()

    def knows_secrets_of(self, service: Service) -> bool:
        return all(source in self._secrets for source in service.every_secret())

    def registry_login(self, service: Service) -> RegistryLogin | None:
        def text(part: str | SecretSource) -> str:
            return part if isinstance(part, str) else self._secrets.get(part, "")

        login = service.registry_login
        return {"username": text(login.username), "password": text(login.password)} if login else None

    def hub_env(self, service: Service, host: str | None = None) -> dict[str, str]:
        """Returns the variables for reaching the hub from a host or, without one, from this machine.

        This machine has its own proxies, and is not the one that is kept offline.
        """
        given = service.server_env | {name: self._secrets.get(source, "") for name, source in service.secrets.items()}
        wanted = (*_HUB_VARIABLES, "HF_HUB_OFFLINE", *PROXY_VARIABLES) if host else _HUB_VARIABLES
        env = {name: value for name, value in given.items() if name.upper() in wanted and value}
        return {**env, "HF_HOME": self._cache(host, service)} if host else env

    def own_hub(self, host: str, service: Service) -> Hub:
        from infdeploy.hostside.clients import hub_for

        return hub_for(self.hub_env(service), self.patience(host, service))

    def patience(self, host: str, service: Service) -> Patience:
        """Returns how this machine waits for a hub or a registry, in a host's place."""
        from infdeploy.hostside.clients import Patience

        session = self._session
        return Patience(lambda text: session.on_event(Event(host, service.name, "waiting", text)), session.closed)

    def own_registry(self, host: str, service: Service) -> Registry:
        """Returns this machine's client for the registry. The host says whether a good certificate is required."""
        from infdeploy.hostside.clients import Registry

        repository = _parts(service)[0]
        is_insecure = self._session.call(host, service.name, calls.is_insecure, repository=repository)
        return Registry(repository, self.registry_login(service), is_insecure, patience=self.patience(host, service))

    def image(self, host: str, service: Service, digest: str | None = None) -> RegistryImage:
        """Describes the service's image for the host's architecture: at `digest`, or else as it is named."""
        repository, tag, own_digest = _parts(service)
        reference = digest or own_digest or tag or ""
        architecture = self._session.facts[host].machine.architecture or ""

        def on_host() -> RegistryImage:
            auth = self.registry_login(service)
            return self._session.call(
                host, service.name, calls.describe_image, repository, reference, architecture, auth
            )

        def here() -> RegistryImage:
            return self.own_registry(host, service).describe(reference, architecture)

        described = self._images.get((repository, reference, architecture), lambda: _ask(on_host, here))
        self._images.add((repository, described["digest"], architecture), described)
        return described

    def commit(self, host: str, service: Service, repository: Repository) -> str:
        """Returns the commit that a repository's revision stands for now."""

        def on_host() -> str:
            return self._resolve_on(host, service, repository)

        def here() -> str:
            return self.own_hub(host, service).commit(repository.name, repository.revision)

        return self._commits.get(repository.reference, lambda: _ask(on_host, here))

    def reaches_hub(self, host: str, service: Service, repository: Repository) -> bool:
        try:
            self._resolve_on(host, service, repository)
        except HostFailure as failure:
            return failure.code != UNREACHABLE
        return True

    def model(
        self, host: str, service: Service, repository: Repository, commit: str | None
    ) -> tuple[Model, Failure | None]:
        """Returns the model as hosts take it, and the hub's refusal of it if a host has it whole all the same."""
        name: ModelName = {
            "cache": self._cache(host, service),
            "repo": repository.name,
            "commit": commit,
            "load_format": repository.load_format,
            "is_sized": repository.is_the_model and is_described(service),
        }
        if commit is None:
            return {**name, "files": [], "description": None}, None

        def on_host() -> ModelContents:
            return self._session.call(host, service.name, calls.list_model, model=name, env=self.hub_env(service, host))

        def here() -> ModelContents:
            from infdeploy.hostside.clients import read_contents

            return read_contents(self.own_hub(host, service), name)

        contents = self._contents.get((service.name, repository, commit), lambda: _ask(on_host, here))
        return {**name, "files": contents["files"], "description": contents["description"]}, contents["refusal"]

    def _resolve_on(self, host: str, service: Service, repository: Repository) -> str:
        env = self.hub_env(service, host)
        return self._commits_by_host.get(
            (host, repository.reference),
            lambda: self._session.call(
                host, service.name, calls.resolve_model, repository.name, repository.revision, env
            ),
        )

    def _cache(self, host: str, service: Service) -> str:
        return model_cache(service, self._session.project.hosts[host], self._session.facts[host])


def _ask(on_host: Callable[[], Answer], here: Callable[[], Answer]) -> Answer:
    """Asks on the host, and on this machine if the host has no route."""
    try:
        return on_host()
    except HostFailure as failure:
        if failure.code != UNREACHABLE:
            raise
    return here()


def is_described(service: Service) -> bool:
    """Tells whether the model's config is worth reading: for its size, or for its task."""
    return service.engine.name in SIZED_ENGINES or bool(service.engine.tasks.get("follows_model"))


def _parts(service: Service) -> tuple[str, str | None, str | None]:
    parts = split_image(service.image or "")
    assert parts
    return parts
