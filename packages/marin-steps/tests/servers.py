"""MinIO, and a stand-in for the Hugging Face Hub, both on loopback."""

import contextlib
import hashlib
import http.server
import json
import os
import socket
import subprocess
import tempfile
import threading
import urllib.parse
from unittest import mock

from toys import wait_until


@contextlib.contextmanager
def minio_bucket():
    """Gives the URL of an empty bucket, and sets the variables that lead to it."""
    import s3fs

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    env = {
        "AWS_ACCESS_KEY_ID": "test-user",
        "AWS_SECRET_ACCESS_KEY": "test-password",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*address),
        "MINIO_ROOT_USER": "test-user",
        "MINIO_ROOT_PASSWORD": "test-password",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }

    def is_listening():
        with contextlib.suppress(OSError), socket.create_connection(address):
            return True

    with mock.patch.dict(os.environ, env), tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as stack:
        command = ["minio", "server", "--quiet", "--certs-dir", f"{home}/certs", "--address", "{}:{}".format(*address)]
        server = stack.enter_context(subprocess.Popen([*command, f"{home}/data"], stdout=subprocess.DEVNULL))
        stack.callback(server.kill)
        stack.callback(s3fs.S3FileSystem.clear_instance_cache)
        wait_until(is_listening)
        s3fs.S3FileSystem().mkdir("bucket")
        yield "s3://bucket"


class Requests(list):
    """The paths that were asked for."""

    def __init__(self, server):
        self._server, self.may_answer = server, threading.Event()
        self.may_answer.set()

    def hang_up(self):
        self.may_answer.set()
        self._server.shutdown()
        self._server.server_close()


@contextlib.contextmanager
def hub(repository):
    """Answers the Hub's listing calls for any repository, from a dict of paths and contents."""

    def entries():
        for path, content in repository.items():
            blob = hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
            yield {"type": "file", "path": path, "size": len(content), "oid": blob}
        for folder in {os.path.dirname(path) for path in repository} - {""}:
            yield {"type": "directory", "path": folder, "oid": "0" * 40}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            requests.may_answer.wait()
            url = urllib.parse.urlsplit(self.path)
            if "/tree/main" not in url.path:
                return self.answer({"id": "lab/corpus", "sha": "0" * 40})
            folder = urllib.parse.unquote(url.path.partition("/tree/main")[2]).strip("/")
            below = [each for each in entries() if each["path"].startswith(f"{folder}/" if folder else "")]
            is_recursive = "recursive=true" in url.query.lower()
            return self.answer([each for each in below if is_recursive or os.path.dirname(each["path"]) == folder])

        def do_POST(self):
            asked = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self.answer([each for each in entries() if each["path"] in asked])

        def answer(self, content):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    from huggingface_hub import HfFileSystem

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    requests = Requests(server)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    options = {"hf": {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}}
    try:
        with mock.patch.dict("fsspec.config.conf", options), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", 0):
            yield requests
    finally:
        requests.hang_up()
        HfFileSystem.clear_instance_cache()
