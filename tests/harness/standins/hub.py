#!/usr/bin/env python3
"""A stand-in for a model hub: `hub.py ADDRESS PORT FOLDER`.

FOLDER/OWNER/NAME/COMMIT/ holds a revision's files, and FOLDER/OWNER/NAME/main the commit of its branch. A file `token`
beside that gates the repository. FOLDER/faults may say `cut` (each large file's first answer stops half way) or
`corrupt`. Large files redirect to the next port, as to a content network. FOLDER/requests lists what was asked.
"""

import functools
import hashlib
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

ADDRESS, PORT, FOLDER = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
LARGE = (".safetensors", ".bin", ".gguf", ".onnx")


@functools.cache
def entry(path, name):
    data = path.read_bytes()
    listed = {
        "type": "file",
        "path": name,
        "size": len(data),
        "oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest(),
    }
    return {**listed, "lfs": {"oid": hashlib.sha256(data).hexdigest()}} if name.endswith(LARGE) else listed


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        asked = {"client": self.client_address[0], "port": self.server.server_port, "path": self.path}
        with open(FOLDER / "requests", "a") as log:
            print(
                json.dumps({**asked, "range": self.headers["Range"], "token": self.headers["Authorization"]}), file=log
            )
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/?]+)[/?]?(.*)", self.path)
        if not found or not (FOLDER / found[1]).is_dir():
            return self.reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        repo, route, revision, rest = FOLDER / found[1], *found.groups()[1:]
        commit = (repo / "main").read_text() if revision == "main" else revision
        if not (repo / commit).is_dir():
            return self.reply(404, b"{}")
        if route == "revision":
            return self.reply(200, json.dumps({"sha": commit}).encode())
        if route == "tree":
            return self.tree(repo / commit, rest)
        is_front = self.server.server_port == PORT
        if (
            is_front
            and (repo / "token").exists()
            and self.headers["Authorization"] != f"Bearer {(repo / 'token').read_text()}"
        ):
            return self.reply(403, b"{}", {"X-Error-Code": "GatedRepo"})
        if is_front and rest.endswith(LARGE):
            return self.reply(302, b"", {"Location": f"http://{ADDRESS}:{PORT + 1}{self.path}"})
        return self.file(repo / commit / unquote(rest))

    def tree(self, folder, query):
        """In two pages."""
        files = [entry(path, str(path.relative_to(folder))) for path in sorted(folder.rglob("*")) if path.is_file()]
        if "cursor" in query:
            return self.reply(200, json.dumps(files[2:]).encode())
        return self.reply(200, json.dumps(files[:2]).encode(), {"Link": f'<{self.path}&cursor=2>; rel="next"'})

    def file(self, path):
        faults = (FOLDER / "faults").read_text() if (FOLDER / "faults").exists() and path.name.endswith(LARGE) else ""
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-").groups()
        with open(path, "rb") as stream:
            stream.seek(int(first))
            data = stream.read(int(last) + 1 - int(first) if last else -1)
        data = data[::-1] if "corrupt" in faults else data
        sent = len(data) // 2 if "cut" in faults and not self.headers["Range"] else len(data)
        self.reply(206 if self.headers["Range"] else 200, data, sent=sent)

    def reply(self, status, body, headers=None, sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:sent])


if __name__ == "__main__":
    front, behind = (ThreadingHTTPServer((ADDRESS, port), Handler) for port in (PORT, PORT + 1))
    threading.Thread(target=behind.serve_forever, daemon=True).start()
    # It ends by itself if its test does not end it.
    threading.Timer(1800, front.shutdown).start()
    print("listening", flush=True)
    front.serve_forever()
