"""Operations on relation arrays: int64 [m, 3] rows of subject index, predicate and object index."""

import numpy as np
from numpy.typing import NDArray


def reindex_relations(relations: NDArray[np.int64], keep_mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return a copy of `relations` that indexes the objects in `keep_mask` [n], which must include all endpoints."""
    result = relations.copy()
    result[:, ::2] = (keep_mask.cumsum() - 1)[relations[:, ::2]]
    return result


def is_first_of_pair(relations: NDArray[np.int64], object_count: int) -> NDArray[np.bool_]:
    """Mark the first row of each ordered pair. For `relations` sorted by score, this is the graph constraint."""
    # A scatter is 2 to 14 times as fast as `np.unique`, for 20 to 9,900 relations.
    pairs, rows = relations[:, 0] * object_count + relations[:, 2], np.arange(len(relations))
    first_rows = np.empty(object_count**2, np.intp)
    first_rows[pairs[::-1]] = rows[::-1]  # a repeated index is assigned the last value
    return first_rows[pairs] == rows
