"""A URL's password or token reaches no cache, result, log or message."""

import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from corpora import files_in, texts_of, write
from marin_data import DataError, TextSource, check_text, read_records

SECRET = "s3cret"


@pytest.fixture
def url_of(tmp_path):
    pytest.importorskip("aiohttp")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield lambda name: f"http://me:{SECRET}@127.0.0.1:{server.server_port}/{name}?sig={SECRET}/{SECRET}"
        server.shutdown()


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("At ftp://me:p@ss/word@host/a.txt, line 3", "At ftp://***@host/a.txt, line 3"),
        ('"https://token@host/a?sig=b&c=d".', '"https://***@host/a?***".'),
        ("hf://datasets/a/b@main/?.txt http://host:80/a@b", "hf://datasets/a/b@main/?.txt http://host:80/a@b"),
    ],
)
def test_a_message_hides_credentials(message, shown):
    assert str(DataError(message)) == shown


def test_a_corpus_at_a_url_leaves_no_credential(tmp_path, url_of, read, caplog):
    write(tmp_path / "site/a.jsonl", ["one"])
    write(tmp_path / "site/b.txt", b"two")
    urls = url_of("a.jsonl"), url_of("b.txt")
    assert texts_of(read(*urls)) == ["one", "two"]
    assert "b.txt" in caplog.text
    assert SECRET not in repr(
        [files_in(tmp_path / "cache"), caplog.text, check_text(TextSource(urls)), list(read_records(urls[0]))]
    )


@pytest.mark.parametrize("name", ["bad.jsonl", "bad.jsonl.gz", "bad.parquet", "missing.jsonl"])
def test_an_error_about_a_url_shows_no_credential(tmp_path, url_of, read, name):
    write(tmp_path / "site" / name.replace("missing", "other"), b"not data")
    with pytest.raises(DataError, match=name) as error:
        read(url_of(name))
    assert SECRET not in "".join(traceback.format_exception(error.value))
