"""Which markers a model never learnt, judged by their rows."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from marin_sft._errors import ChatError
from marin_sft._format.markers import Marker

# As a share of a usual row's length. In SmolLM2-135M, unused tokens lie within 0.03 of one another, and the end of turn
# is 0.2 from its nearest neighbour once the model has been taught to chat.
_ALIKE = 0.1
_WRITTEN = (Marker.END_OF_TURN, Marker.THINK, Marker.THINK_END, Marker.CALL, Marker.CALL_END)


def untrained_markers(markers: Mapping[int, Marker], embedding: ArrayLike, head: ArrayLike | None) -> tuple[int, ...]:
    never_read = _untouched(list(markers), embedding)
    never_predicted = never_read if head is None else _untouched(list(markers), head)
    # No model predicts the start of text, and one that has learnt to end a turn may have only read the other turns.
    has_chatted = all(markers[id_] is not Marker.END_OF_TURN for id_ in never_read | never_predicted)
    predicted = _WRITTEN if has_chatted else [marker for marker in Marker if marker is not Marker.BEGIN]
    return tuple(sorted(never_read | {id_ for id_ in never_predicted if markers[id_] in predicted}))


def _untouched(ids: list[int], table: ArrayLike) -> set[int]:
    """Tokens that never occur all get the same updates, so their rows decay to zero or become twins."""
    rows = np.asarray(table, np.float32)
    if rows.ndim != 2 or not rows.size:
        raise ChatError(f"An embedding or a head has a row for each token, but this has the shape {rows.shape}.")
    squares = np.einsum("vd,vd->v", rows, rows)

    def distances(point: np.ndarray) -> np.ndarray:
        return np.sqrt(np.maximum(0, squares - 2 * (rows @ point) + point @ point))  # type: ignore[no-any-return]

    mean = rows.mean(axis=0)
    near = _ALIKE * np.median(distances(mean))

    def is_untouched(id_: int) -> bool:
        row = rows[id_]
        return bool(min(np.linalg.norm(row), np.linalg.norm(row - mean), *np.sort(distances(row))[1:2]) <= near)

    return {id_ for id_ in ids if id_ >= len(rows) or is_untouched(id_)}
