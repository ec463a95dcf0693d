"""No password or token in a URL is stored or shown."""

import dataclasses
import traceback
from pathlib import Path

import pytest
from marin_steps import ArtifactStep, StepError, StepRunner, current_step, step, without_secrets
from marin_steps._backends.slurm_mailbox import Mailbox
from marin_steps._backends.slurm_script import batch_script
from marin_steps._store.formats import VERSIONS

URLS = ["https://me:HIDDEN@host/a.txt", "https://HIDDEN@host/a.txt", "https://host/a.txt?token=HIDDEN"]


def stored(runner):
    return b"".join(path.read_bytes() for path in Path(runner.prefix).rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        *((url, "https://host/a.txt") for url in URLS),
        ("sftp://me:p@ss@host:22/a", "sftp://host:22/a"),
        ("sftp://me:p/s'@host:22/a", "sftp://host:22/a"),
        (
            "Cannot read 'HTTP://a:b@[::1]:80/x?k=1&j=2', or s3://b/k?sig=3.",
            "Cannot read 'HTTP://[::1]:80/x', or s3://b/k.",
        ),
        ("zip::https://a:b@host/x", "zip::https://host/x"),
        *((url, url) for url in ["s3://b/part-?.txt", "hf://gpt2@main/a", "http://host:80/a@b", "/a:b@c?d=e"]),
    ],
)
def test_without_secrets(text, shown):
    assert without_secrets(text) == shown


def use(url, fails):
    print("reading", url)
    current_step().say(f"at {url}")
    if fails:
        raise FileNotFoundError(url)


@pytest.mark.parametrize("url", URLS)
def test_a_url_in_a_config_reaches_no_file_and_no_message(tmp_path, capsys, url):
    runner = StepRunner(tmp_path)
    runner.run([step(use)(url, False)])
    other = step(use)(url.replace("HIDDEN", "HIDDEN2"), True)
    said = str(runner.plan([other]))
    with pytest.raises(StepError) as raised:
        runner.run([other])
    with pytest.raises(StepError, match="its result holds a URL's password or token"):
        runner.run([step(lambda url: [url], name="echo")(url)])
    said += "".join([*traceback.format_exception(raised.value), str(raised.value.summary), *capsys.readouterr()])
    assert "HIDDEN" not in said and "https://host/a.txt" in said
    assert b"HIDDEN" not in stored(runner) and b"reading https://host/a.txt" in stored(runner)


def test_an_old_record_loses_its_secrets_when_it_is_next_served(runner, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("text")
    raw = ArtifactStep.adopt("raw", "1", tmp_path / "a.txt")
    runner.run([raw])
    record = dataclasses.replace(runner._store.read(raw._key), location=URLS[0], config=URLS)
    with monkeypatch.context() as patch:
        patch.setitem(VERSIONS, "record", 2)
        runner._store.replace(record)
    assert b"HIDDEN" in stored(runner)
    assert not runner.run([raw]).built
    assert b"HIDDEN" not in stored(runner)


def test_a_slurm_job_shows_none(runner):
    assert "HIDDEN" not in batch_script([], {"HTTPS_PROXY": URLS[0]}, 1, ["true"])
    Path(runner._store.books("a")).mkdir(parents=True)
    mailbox = Mailbox(runner._store, "a/1-0123456789ab", "token")
    assert mailbox.work(mailbox.put_work(URLS)) == URLS
    assert b"HIDDEN" not in stored(runner)


def test_a_store_with_a_password_in_its_url_is_refused():
    with pytest.raises(StepError, match="store sftp://host/store holds a password"):
        StepRunner("sftp://me:HIDDEN@host/store")
