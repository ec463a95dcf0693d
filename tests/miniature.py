"""A ladder that takes seconds. Run as a script, it writes itself to the folder given."""

import ast
import inspect
import json
import subprocess
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

DELPHI = str(Path(sysconfig.get_path("scripts"), "delphi"))
LADDER = """\
store = "store"
budgets = [4e8, 1e9, 2.5e9]
targets = [5e9]
validation_rows = 128

[sources.prose]
path = "prose.jsonl"
weight = 0.7
validation_share = 0.1
shard_bytes = 20_000

[sources.code]
path = "code.jsonl"
weight = 0.3
validation_share = 0.1

[recipe]
seq_len = 16
overrides = { widths = [2, 8, 48], head_dim = 2, max_layers = 1, min_steps = 5, max_batch = 8 }
"""


class Miniature:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.file, self.store = self.folder / "LADDER.toml", self.folder / "store"
        if not self.file.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            for name, texts in _documents().items():
                (self.folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
            self.file.write_text(LADDER)

    def edit(self, old, new):
        text = self.file.read_text()
        assert old in text
        self.file.write_text(text.replace(old, new))

    def delphi(self, *arguments, check=True, **options):
        # From another folder, since the file's paths are relative to the file.
        done = subprocess.run(
            [DELPHI, *map(str, arguments)], cwd=self.folder.parent, capture_output=True, text=True, **options
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def run(self, *arguments, **options):
        return json.loads(self.delphi("run", self.file, "--json", *arguments, **options).stdout)

    def records(self, under=""):
        """The record of each finished step, by its file."""
        return {path: json.loads(path.read_bytes()) for path in (self.store / under).rglob("*.record.json")}


def _documents():
    return {
        "prose": [paragraph for topic in topics.values() for paragraph in topic.split("\n\n") if len(paragraph) > 80],
        "code": [ast.unparse(node) for module in (ast, inspect) for node in ast.parse(inspect.getsource(module)).body],
    }


if __name__ == "__main__":
    Miniature(sys.argv[1])
