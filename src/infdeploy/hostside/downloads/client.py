"""Downloads files over HTTP, resuming and verifying them.

Hosts use this, and so does the operator's machine in their place.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import http.client
import os
import ssl
import time
import urllib.error
import urllib.request
from email.message import Message
from typing import IO, Callable, Iterator, Mapping, NamedTuple
from urllib.parse import urlsplit

from ..shared.wire import UNREACHABLE, HostError
from ..system import disk

PASSING_TROUBLE = (429, 500, 502, 503, 504)
_ATTEMPTS_WITHOUT_PROGRESS = 4
_CHUNK = 1 << 20


class Refused(HostError):
    """The server answered, and the answer was no."""

    def __init__(self, url: str, status: int, headers: Message) -> None:
        super().__init__("refused", f"{urlsplit(url).hostname} answered {status}", "try again later")
        self.status, self.headers = status, headers


class Blob(NamedTuple):
    """Is a file named by its hash: SHA-256, or git's SHA-1 where the name is that short."""

    path: str
    size: int

    @property
    def partial(self) -> str:
        # Not huggingface_hub's name for it, since the two do not share a lock.
        return f"{self.path}.partial"

    def is_missing(self) -> bool:
        return not (os.path.isfile(self.path) and os.path.getsize(self.path) == self.size)

    def bytes_held(self) -> int:
        """Returns how many bytes an unfinished transfer has."""
        return min(os.path.getsize(self.partial), self.size) if os.path.isfile(self.partial) else 0

    def finish(self) -> None:
        expected = os.path.basename(self.path)
        digest = hashlib.sha256() if len(expected) == 64 else hashlib.sha1(b"blob %d\0" % self.size)
        with open(self.partial, "rb") as stream:
            for chunk in iter(lambda: stream.read(_CHUNK), b""):
                digest.update(chunk)
            os.fsync(stream.fileno())
        if digest.hexdigest() != expected:
            disk.delete(self.partial)
            raise HostError("damaged-download", f"what arrived for {self.path} has another hash", "run again")
        os.replace(self.partial, self.path)

    @contextlib.contextmanager
    def appending(self) -> Iterator[IO[bytes]]:
        """Opens the partial file for appending, with a lock, as hosts may share a cache over the network."""
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        with open(self.partial, "ab") as stream:
            deadline = time.monotonic() + 4 * 3600
            while not _lock(stream):
                if time.monotonic() > deadline:
                    raise HostError("timeout", f"another process keeps writing {self.partial}", "stop that process")
                time.sleep(0.5)
            stream.seek(0, os.SEEK_END)
            yield stream


class Client:
    def __init__(self, proxies: Mapping[str, str] | None = None, context: ssl.SSLContext | None = None) -> None:
        handlers = [_Proxies({**urllib.request.getproxies(), **(proxies or {})}), _Redirects()]
        self._opener = urllib.request.build_opener(*handlers, urllib.request.HTTPSHandler(context=context))

    @contextlib.contextmanager
    def open(self, url: str, headers: Mapping[str, str], timeout: float = 15) -> Iterator[http.client.HTTPResponse]:
        try:
            with self._opener.open(urllib.request.Request(url, headers=dict(headers)), timeout=timeout) as response:
                yield response
        except urllib.error.HTTPError as error:
            error.close()
            raise Refused(url, error.code, error.headers) from None
        except (OSError, http.client.HTTPException, ValueError) as error:
            if getattr(error, "errno", None) in disk.OUT_OF_SPACE:
                raise
            # A ValueError may quote a header, and so a token.
            reason = "bad address or token" if type(error) is ValueError else getattr(error, "reason", error)
            raise HostError(
                UNREACHABLE, f"cannot reach {urlsplit(url).hostname}: {reason}", "check the network"
            ) from None

    def fetch(self, url: str, headers: Mapping[str, str], blob: Blob, advance: Callable[[int], None]) -> None:
        """Downloads a blob unless it is there. `advance` is told of each piece, and may raise to stop the download."""
        if not blob.is_missing():
            return
        with blob.appending() as stream:
            # Whoever held the lock may have finished it.
            if not blob.is_missing():
                disk.delete(blob.partial)
                return
            failures = 0
            while stream.tell() < blob.size:
                before = stream.tell()
                try:
                    self._continue(url, headers, stream, blob.size, advance)
                    problem = HostError(UNREACHABLE, f"{urlsplit(url).hostname} ends its answer early", "run again")
                except HostError as error:
                    may_pass = isinstance(error, Refused) and error.status in PASSING_TROUBLE
                    if error.code != UNREACHABLE and not may_pass:
                        raise
                    problem = error
                failures = 0 if stream.tell() > before else failures + 1
                if failures == _ATTEMPTS_WITHOUT_PROGRESS:
                    raise problem
                time.sleep(failures)
            stream.flush()
            blob.finish()

    def _continue(
        self, url: str, headers: Mapping[str, str], stream: IO[bytes], size: int, advance: Callable[[int], None]
    ) -> None:
        resuming = {"Range": f"bytes={stream.tell()}-"} if stream.tell() else {}
        with self.open(url, {**headers, **resuming}, timeout=120) as response:
            if resuming and response.status != 206:
                advance(-stream.tell())
                stream.truncate(0)
                stream.seek(0)
            for chunk in iter(lambda: response.read1(min(_CHUNK, size - stream.tell())), b""):
                stream.write(chunk)
                advance(len(chunk))


class _Proxies(urllib.request.ProxyHandler):
    """Applies the given proxies and their exceptions.

    urllib takes exceptions only from this process's own environment.
    """

    def __init__(self, proxies: dict[str, str]) -> None:
        super().__init__(proxies)
        self._all = proxies

    def proxy_open(self, req: urllib.request.Request, proxy: str, type: str) -> object:
        is_excepted = urllib.request.proxy_bypass_environment(req.host, self._all)  # type: ignore[attr-defined]
        return None if is_excepted else super().proxy_open(req, proxy, type)


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Follows redirects, and drops the token on the way to another server. Large files are on such servers."""

    def redirect_request(
        self,
        req: urllib.request.Request,
        fp: IO[bytes],
        code: int,
        msg: str,
        headers: http.client.HTTPMessage,
        newurl: str,
    ) -> urllib.request.Request | None:
        request = super().redirect_request(req, fp, code, msg, headers, newurl)
        if request and urlsplit(newurl)[:2] != urlsplit(req.full_url)[:2]:
            request.remove_header("Authorization")
        return request


def _lock(stream: IO[bytes]) -> bool:
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        # A file system without locks. The hash still catches two writers.
        pass
    return True
