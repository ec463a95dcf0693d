"""Running a ladder file in the tests' own process, so that each shape compiles once for all tests."""

import csv

from marin_steps import InProcess

from experiments.runs import Lab
from experiments.workflow.file import read_ladder
from experiments.workflow.order import Workflow
from experiments.workflow.running import run_workflow


def run(miniature, until=None, stale="warn"):
    """What `delphi run --json` prints, with its `text`, the `page`, runs.csv's `rows` and the `new` steps."""
    before, ladder = set(miniature.store.rglob("*.record.json")), read_ladder(miniature.file)
    lab = Lab(ladder.store, ladder.hardware, stale=stale, tracking=ladder.tracking, backend=InProcess())
    outcome = run_workflow(Workflow(ladder, lab), until)
    with open(outcome.runs_csv, newline="") as table, open(outcome.report, encoding="utf-8") as page:
        return outcome.as_json() | {
            "text": "\n".join(outcome.lines()),
            "page": page.read(),
            "rows": list(csv.DictReader(table)),
            "new": sorted(record["name"] for path, record in miniature.records().items() if path not in before),
        }


def new_runs(outcome):
    return [name for name in outcome["new"] if name.startswith(("runs/", "trunks/"))]
