"""The runner's side of one attempt at a step: preparing its folder and config, and publishing its record."""

import time

from marin_steps._engine.job import Job, Produced
from marin_steps._errors import StepError
from marin_steps._identity.context import RunContext
from marin_steps._planning.graph import Node, now
from marin_steps._store.lease import Lease
from marin_steps._store.records import Record, pack


class Attempt:
    def __init__(self, node: Node, lease: Lease) -> None:
        self.node, self.lease = node, lease
        self._store = node.store
        self._code = node.code.parts
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def prepare(self, resume_other_code: bool) -> Job:
        node, step = self.node, self.node.step
        if step._first_phase().fingerprint != step.fingerprint():
            raise StepError(
                "build_config now gives another config than the one that was hashed. It must not read anything that "
                "changes, such as the time or a loop's variable: bind those as `lambda ctx, rate=rate: ...`."
            )
        inputs = {each.step.fingerprint(): each for each in node.inputs}
        paths = {fingerprint: each.path for fingerprint, each in inputs.items()}
        config = step.build_config(RunContext(node.path, paths, lambda each: inputs[each.fingerprint()].result()))
        resumes = self._prepare_folder(resume_other_code)
        heading = f"--- {now()} {step}: {'resuming' if resumes else '; '.join(node.reasons)}"
        load = lambda: (step.run, config, step.result_type)  # noqa: E731
        return Job(self._store.prefix, self.lease, heading, tuple(step.volatile), load)

    def _prepare_folder(self, resume_other_code: bool) -> bool:
        """Empties the output folder, unless the step resumes from it. Returns whether it does."""
        node, store, files = self.node, self._store, self._store.files
        inputs = node.input_digests()
        partial = store.read_partial(node.key) if node.step.resumable and node.record is None else None
        files.remove(store.record_path(node.key))
        node.record = None
        fits = partial and partial["inputs"] == inputs and (resume_other_code or partial["code"] == self._code)
        if partial and fits and files.tree(node.path):
            # The record credits the code that began the work, so if that has changed, the result is stale.
            self._code = partial["code"]
            return True
        files.remove(store.partial_path(node.key))
        files.remove_tree(node.path)
        files.make_folder(node.path)
        if node.step.resumable:
            files.write(store.partial_path(node.key), pack("partial", {"inputs": inputs, "code": self._code}))
        return False

    def refuse_if_inputs_changed(self) -> None:
        for each in self.node.inputs:
            if faults := each.faults(each.compare()):
                self._store.files.remove(self._store.partial_path(self.node.key))
                raise StepError("\n".join([f"its input {each.step} changed during the run:", *faults]))

    def publish(self, produced: Produced) -> bool:
        """Writes the record, unless the lease was lost."""
        node, step, store = self.node, self.node.step, self._store
        record = Record(
            name=step.name,
            version=step.version,
            fingerprint=step.fingerprint(),
            config=step._request.config,
            files=produced.files,
            volatile=list(step.volatile),
            finished=now(),
            result=produced.result,
            result_digest=produced.result_digest,
            inputs=node.input_digests(),
            code=self._code,
            libraries=node.code.versions(),
            seconds=round(self.seconds, 3),
        )
        if not self.lease.is_held(store):
            return False
        # Creating rather than overwriting fences an owner that dozes off right here. If such an owner got in first,
        # the one that still holds the lease corrects it.
        if not store.create(record):
            if not self.lease.is_held(store):
                return False
            store.replace(record)
        if step.resumable:
            store.files.remove(store.partial_path(node.key))
        node.record = record
        return True
