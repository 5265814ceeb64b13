"""Defines the shapes of what is said of images, models and staging. Import these under `TYPE_CHECKING` only."""

from __future__ import annotations

from typing import TYPE_CHECKING, Mapping, Sequence, TypedDict

if TYPE_CHECKING:
    from typing_extensions import NotRequired

    from ..messages import Failure
    from ..wire import Json
    from .facts import SeenDisk


class RegistryLogin(TypedDict):
    username: str
    password: str


class ImagePart(TypedDict):
    """Names a layer or the configuration of an image, as its registry keeps it."""

    digest: str
    size: int


class Layer(ImagePart):
    # The digest of its unpacked content, which is how Docker knows it.
    diff: str


class ImageTraits(TypedDict):
    """Holds what decides whether an image can run on a host."""

    architectures: Sequence[str]
    env: Sequence[str]


class ImageBuild(TypedDict):
    """Lists the parts of an image for one architecture. Its configuration's digest is the image's id."""

    config: ImagePart
    layers: Sequence[Layer]


class RegistryImage(ImageTraits):
    digest: str
    # None if it is not built for the architecture that was asked for.
    build: ImageBuild | None


class ImageOnHost(TypedDict):
    # None if the host does not have it.
    present: ImageTraits | None
    # The layers of each image that it has, from the bottom, if a new image can build on them.
    layer_chains: Sequence[Sequence[str]]
    # Its Docker pulls the image through a mirror.
    has_mirror: bool
    disk: SeenDisk


class PrivateNetwork(TypedDict):
    address: str
    # None if it has no neighbours that a route tells of.
    subnet: str | None


class Listening(TypedDict):
    """Tells a host where and how to serve its peers."""

    address: str
    # With 0, the kernel picks one.
    port: int
    # A certificate with its key, and the token that peers have to show. Both are made for one run.
    pem: str
    token: str
    # The most bytes a second that it may send.
    rate: float | None


class ServingPeer(TypedDict):
    """Says where a host serves, how it is recognised, and what it has to be shown."""

    host: str
    address: str
    port: int
    # The SHA-256 of its certificate.
    fingerprint: str
    token: str


class Route(TypedDict):
    """Tells a host which peers to ask first, the nearest first, and the most bytes a second that it may take."""

    peers: Sequence[ServingPeer]
    rate: float | None


class CompileCaches(TypedDict):
    # The size of each, by its path from the service's home.
    files: Mapping[str, int]
    processor: str | None
    free_bytes: int


class Archive(TypedDict):
    """Names packed compile caches by their SHA-256."""

    name: str
    size: int


class LargeFile(TypedDict, total=False):
    oid: str


class ListedFile(TypedDict):
    """Is an entry of the hub's `tree` route. For a large file, `oid` names only its pointer."""

    path: str
    size: int
    oid: str
    lfs: NotRequired[LargeFile | None]


class HubFile(TypedDict):
    path: str
    size: int
    sha256: str | None
    # Its name in a cache: its SHA-256 if it is large, else its git hash. A gated repository hides that.
    blob: str | None


class HubListing(TypedDict):
    commit: str
    files: Sequence[HubFile]


class Weights(TypedDict):
    weight_bytes: int
    format: str
    # What most of the bytes are, if a header told.
    stored_dtype: str | None
    # The size is what an index states, as the files are not there. Some state that of the model before quantizing.
    is_size_stated: NotRequired[bool]


class ModelDescription(Weights):
    """Describes a model for sizing."""

    # Its config.json, without the long lists.
    config: Json
    # It is packaged as an embedding model.
    pooling: bool
    lacks_chat_template: NotRequired[bool]


class ModelName(TypedDict):
    """Says which model is wanted in which cache."""

    cache: str
    repo: str
    # None leaves it to the engine.
    commit: str | None
    load_format: str | None
    # Its description is wanted too.
    is_sized: bool


class Model(ModelName):
    """Is a model with the files that an engine loads."""

    files: Sequence[HubFile]
    description: ModelDescription | None


class ModelContents(TypedDict):
    files: Sequence[HubFile]
    description: ModelDescription | None
    # How the hub now refuses a model that the host has whole.
    refusal: Failure | None


class StagedModel(Model):
    """Is a model's entry in a host's ledger."""

    # The blobs that infdeploy put in the cache, and so may delete.
    fetched: Sequence[str]


class StagedImage(TypedDict):
    """Is an image's entry in a host's ledger."""

    # Our own name for it, and the name that it was pulled by. None is an image that was there, or was sent.
    tag: str
    pulled: str | None


class ModelsOnHost(TypedDict):
    disk: SeenDisk
    # The bytes that have yet to come, by the path of each blob.
    missing: Mapping[str, int]
    # The repositories with no commit that the cache has no revision of.
    uncached: Sequence[str]
    absent_paths: Sequence[str]
    description: ModelDescription | None


class Supervisor(TypedDict):
    """Carries supervisord to a host, as a zip file in base64."""

    version: str
    archive: str


class FlagQuestion(TypedDict):
    """Says how an engine is asked whether it takes a release's flags."""

    arguments: Sequence[str]
    # The spellings of each flag. Every version of the engine lists the first.
    flags: Sequence[Sequence[str]]
    has_volumes: bool


class Peer(TypedDict):
    """Says where another host of a group waits, and what it answers."""

    host: str
    address: str
    port: int
    token: str


class WorkerNode(TypedDict):
    """Says where rank 0 will start a worker. With no `ssh` login, that is on its own host."""

    host: str
    ssh: str | None
    worker: str
    artifact: str


class Unused(TypedDict):
    """Names a thing that `gc` deletes."""

    kind: str
    name: str
    bytes: int
