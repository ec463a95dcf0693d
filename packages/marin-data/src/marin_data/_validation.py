"""The finite rows on which a source is scored."""

from functools import cached_property

import numpy as np

from marin_data._cache import segment_starts
from marin_data._errors import whole_number
from marin_data._rows import PAGE_TOKENS, Batch, RowReader, assemble


class ValidationSet:
    """One source's validation rows in stored order, the last one padded. `Batch.source` is -1."""

    def __init__(self, reader: RowReader, seq_len: int, max_rows: int | None) -> None:
        self._reader, self._seq_len = reader, seq_len
        self._stored_rows = reader.whole_rows + bool(reader.spare_tokens)
        self.num_rows: int = min(self._stored_rows, max_rows or self._stored_rows)

    def rows(self, start: int, stop: int) -> Batch:
        start = whole_number("start", start, 0, self.num_rows)
        stop = whole_number("stop", stop, start, self.num_rows)
        # Under a cap, each row is the middle one of an equal stretch of the stored rows.
        rows = np.array([(2 * row + 1) * self._stored_rows // (2 * self.num_rows) for row in range(start, stop)])
        reads = [(np.arange(len(rows)), self._reader.read(rows))] if len(rows) else []
        batch = assemble(np.full(len(rows), -1), self._seq_len, reads)
        if len(rows) and rows[-1] == self._reader.whole_rows:
            batch.loss_weight[-1, self._reader.spare_tokens :] = 0
            batch.segment_ids[-1, self._reader.spare_tokens :] = -1
        return batch

    @cached_property
    def num_bytes(self) -> float:
        """The UTF-8 size of the tokens that are scored, each times its weight. Special tokens count 0."""
        token_bytes, step = self._reader.cache.tokenizer.token_bytes, max(1, PAGE_TOKENS // self._seq_len)
        total = 0.0
        for start in range(0, self.num_rows, step):
            batch = self.rows(start, min(start + step, self.num_rows))
            total += float(
                np.sum(batch.loss_weight * token_bytes[batch.tokens], where=~segment_starts(batch.segment_ids))
            )
        return total
