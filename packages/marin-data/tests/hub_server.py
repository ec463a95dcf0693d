"""A server on loopback that speaks the part of the Hugging Face Hub's protocol that data sets use."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info|resolve)/([^/]+)(?:/(.*))?)?")
_PAGE = 3


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.gated = {}, set()
        self.requests, self.sent = [], {}
        """Each request's path, and how many bytes of each file were sent."""

    def publish(self, name, files, configs=None, branch="main"):
        """Makes a commit of `files`, whose card has `configs`, and returns its hash."""
        commit = hashlib.sha1(repr((files, configs)).encode()).hexdigest()
        self.commits.setdefault(name, {}).update(dict.fromkeys([branch, commit], (commit, files, configs)))
        return commit


@contextmanager
def serving_hub():
    """For another process, set HF_ENDPOINT to the hub's `url`."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append(url.path)
        route = _ROUTE.fullmatch(url.path)
        name, verb, revision, path = (unquote(part or "") for part in route.groups()) if route else [""] * 4
        if name not in hub.commits:
            return self.refuse(401, "RepoNotFound")
        if (revision or "main") not in hub.commits[name]:
            return self.refuse(404, "RevisionNotFound")
        commit, files, configs = hub.commits[name][revision or "main"]
        if verb == "tree":
            return self.list_tree(files, path, parse_qs(url.query))
        if verb == "paths-info":
            paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.reply(200, [_entry(path, files[path]) for path in paths if path in files])
        if verb != "resolve":
            return self.reply(
                200, {"id": name, "sha": commit} | ({"cardData": {"configs": configs}} if configs else {})
            )
        if name in hub.gated:
            return self.refuse(401, "GatedRepo")
        return self.send_file(commit, path, files[path]) if path in files else self.refuse(404, "EntryNotFound")

    do_HEAD = do_POST = do_GET

    def list_tree(self, files, folder, query):
        entries = [_entry(path, files[path]) for path in files if not folder or path.startswith(f"{folder}/")]
        if not entries:
            return self.refuse(404, "EntryNotFound")
        stop = int(query.get("cursor", [0])[0]) + _PAGE
        link = f'<{self.server.url}{urlsplit(self.path).path}?cursor={stop}>; rel="next"'
        return self.reply(200, entries[stop - _PAGE : stop], {"Link": link} if stop < len(entries) else {})

    def send_file(self, commit, path, content):
        status, headers = 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(wanted[1]), min(int(wanted[2] or len(content)), len(content) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            status, content = 206, content[first : last + 1]
        if self.command == "GET":
            self.server.sent[path] = self.server.sent.get(path, 0) + len(content)
        self.reply(status, content, headers)

    def refuse(self, status, code):
        self.reply(status, {"error": code}, {"X-Error-Code": code})

    def reply(self, status, content, headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def _entry(path, content):
    return {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
