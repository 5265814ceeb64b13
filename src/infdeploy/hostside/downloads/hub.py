"""Talks to a model hub, through the few routes that Hugging Face and its mirrors all have."""

from __future__ import annotations

import contextlib
import json
import re
from typing import TYPE_CHECKING, Any, Generator, Iterator, Mapping
from urllib.parse import quote, urlsplit

from ..shared.addresses import PROXY_VARIABLES
from ..shared.wire import UNREACHABLE, HostError
from . import ranges
from .client import Client, Refused
from .patience import Patience

if TYPE_CHECKING:
    from ..shared.shapes.supplies import HubFile, HubListing, ListedFile


_DEFAULT_ENDPOINT = "https://huggingface.co"
_MOST_PAGES = 200
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class Hub:
    def __init__(
        self,
        endpoint: str,
        token: str | None,
        proxies: Mapping[str, str] | None = None,
        patience: Patience | None = None,
    ) -> None:
        self.endpoint = endpoint.rstrip("/")
        self._headers = {"User-Agent": "infdeploy"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        self._client = Client(proxies, patience=patience)

    @classmethod
    def from_environment(cls, env: Mapping[str, str], patience: Patience | None = None) -> Hub:
        proxies = {name[:-6].lower(): env[name] for name in env if name.upper() in PROXY_VARIABLES}
        token = env.get("HF_TOKEN") or env.get("HUGGING_FACE_HUB_TOKEN")
        return cls(env.get("HF_ENDPOINT") or _DEFAULT_ENDPOINT, token, proxies, patience)

    def commit(self, repo: str, revision: str = "main") -> str:
        with self._explained(repo):
            commit = self._json(f"{self.endpoint}/api/models/{repo}/revision/{quote(revision, safe='')}")[0]["sha"]
            if not _HASH.fullmatch(commit):
                raise ValueError(commit)
            return str(commit)

    def listing(self, repo: str, revision: str = "main") -> HubListing:
        """Lists the files of a revision.

        `blob` is each file's name in a cache: its SHA-256 if it is large, else its git hash.
        """
        commit = revision if _HASH.fullmatch(revision) else self.commit(repo, revision)
        url: str | None = f"{self.endpoint}/api/models/{repo}/tree/{commit}?recursive=true"
        files = []
        with self._explained(repo):
            for _ in range(_MOST_PAGES):
                if url:
                    entries, url = self._json(url)
                    files += [_file(entry) for entry in entries if entry["type"] == "file"]
        return {"commit": commit, "files": files}

    def read(self, repo: str, commit: str, path: str, limit: int) -> bytes:
        """Returns a file's first `limit` bytes."""
        headers = {**self._headers, "Range": f"bytes=0-{limit - 1}"}
        with self._explained(repo), self._client.open(self._url(repo, commit, path), headers, 60) as response:
            return response.read(limit)

    def stream(
        self, repo: str, commit: str, file: HubFile, offset: int, throttle: ranges.Throttle
    ) -> Generator[bytes, None, None]:
        """Yields a file from `offset` on."""
        url = self._url(repo, commit, file["path"])
        with self._explained(repo):
            yield from ranges.read(
                lambda headers, timeout: self._client.open(url, {**self._headers, **headers}, timeout),
                file["size"],
                offset,
                throttle,
            )

    def _url(self, repo: str, commit: str, path: str) -> str:
        return f"{self.endpoint}/{repo}/resolve/{commit}/{quote(path)}"

    def _json(self, url: str) -> tuple[Any, str | None]:
        """Returns the answer, and the address of its next page.

        A mirror may link to the hub behind it, so only the query is taken.
        """
        with self._client.open(url, self._headers) as response:
            body = response.read(64 << 20)
            following = re.search(r'<([^>]+)>;\s*rel="next"', response.headers["Link"] or "")
        return json.loads(body), f"{url.partition('?')[0]}?{urlsplit(following[1]).query}" if following else None

    @contextlib.contextmanager
    def _explained(self, repo: str) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            has_token = "Authorization" in self._headers
            if error.headers["X-Error-Code"] == "GatedRepo" or error.status == 403:
                fix = "accept its terms with the token's account" if has_token else "add HF_TOKEN to `secrets`"
                raise HostError("gated-model", f"the hub refuses access to {repo}", fix) from None
            if error.status in (401, 404):
                token_fix = "HF_TOKEN" if has_token else "add HF_TOKEN if it is private"
                fix = f"check its name and revision, and {token_fix}"
                raise HostError("unknown-model", f"the hub has no {repo} for us ({error.status})", fix) from None
            raise HostError(UNREACHABLE, error.message, error.fix) from None
        except (ValueError, LookupError, TypeError):
            raise HostError(
                UNREACHABLE, f"{self.endpoint} does not answer as a hub does", "check HF_ENDPOINT"
            ) from None


def _file(entry: ListedFile) -> HubFile:
    large = entry.get("lfs") or {}
    path, blob = entry["path"], large.get("oid") or entry["oid"]
    if path.startswith("/") or ".." in path.split("/"):
        raise ValueError(path)
    # A gated repository hides its hashes from those without access.
    known = blob if _HASH.fullmatch(blob) else None
    return {"path": path, "size": int(entry["size"]), "sha256": known if large else None, "blob": known}
