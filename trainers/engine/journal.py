"""log.jsonl, and the same figures for TensorBoard."""

import json
from contextlib import suppress
from pathlib import Path

from autoseg.errors import needs_extra
from autoseg.files import write_text

FILE = "log.jsonl"


class Journal:
    def __init__(self, folder: Path, step: int, tensorboard: bool) -> None:
        """Rows after `step` belong to work that was lost, and so does a damaged line."""
        self.path = folder / FILE
        kept = []
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValueError):  # a power cut may leave zeros or half a row
                if json.loads(line)["step"] <= step:
                    kept.append(f"{line.decode()}\n")
        write_text(self.path, "".join(kept))
        self.board = None
        if tensorboard:
            with needs_extra("tensorboard"):
                from torch.utils.tensorboard import SummaryWriter
            self.board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)

    def add(self, row: dict[str, float]) -> None:
        with self.path.open("a") as stream:
            stream.write(json.dumps(row) + "\n")
        if self.board:
            for key, value in row.items():
                self.board.add_scalar(key, value, row["step"])

    def close(self) -> None:
        if self.board:
            self.board.close()
