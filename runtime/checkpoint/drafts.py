"""A quantized checkpoint's draft table, which is a file of its own beside the weights."""

from pathlib import Path

import numpy as np

from runtime.model.draft_table import ORDER, SHARE_STEPS, DraftTable
from runtime.system.errors import Refusal

FILE = "drafts.npy"


def write(folder: Path, table: DraftTable) -> None:
    np.save(folder / FILE, table.rows)


def read(folder: Path, vocabulary: int) -> DraftTable | None:
    """None if there is none. Drafts then come from the text so far alone."""
    if not (path := folder / FILE).exists():
        return None
    damaged = Refusal(f"{path} is damaged. Copy it again, or delete it, which only makes drafts less good.")
    try:
        rows = np.load(path, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise damaged from error
    if rows.dtype != np.int32 or rows.shape[1:] != DraftTable().rows.shape[1:]:
        raise damaged
    if ((rows[:, ORDER:] < 0).any()) or (rows[:, ORDER + 1 :] // SHARE_STEPS >= vocabulary).any():
        raise damaged
    return DraftTable(rows)
