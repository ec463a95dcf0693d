"""A ladder that takes seconds. Run as a script, it writes itself to the folder given."""

import ast
import inspect
import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

LADDER = """
budgets = [4e8, 1e9, 2.5e9]
targets = [1e10]
validation_rows = 128

[sources.prose]
path = "prose.jsonl"
weight = 0.7
validation_share = 0.1

[sources.code]
path = "code.jsonl"
weight = 0.3
validation_share = 0.1

[recipe]
seq_len = 16
overrides = { widths = [2, 8, 48], head_dim = 2, max_layers = 1, min_steps = 5 }
"""


def write_miniature(folder):
    folder.mkdir(parents=True, exist_ok=True)
    documents = {
        "prose": [paragraph for topic in topics.values() for paragraph in topic.split("\n\n") if len(paragraph) > 80],
        "code": [ast.unparse(node) for module in (ast, inspect) for node in ast.parse(inspect.getsource(module)).body],
    }
    for name, texts in documents.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (folder / "LADDER.toml").write_text(LADDER)
    return folder / "LADDER.toml"


if __name__ == "__main__":
    write_miniature(Path(sys.argv[1]))
