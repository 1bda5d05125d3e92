"""A stand-in for a GPU. Like one, it takes batches at once and works through them in order, each in a set time."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from torch import Tensor

from wsi_pipeline.stages.extract import feed
from wsi_pipeline.stages.extract.encoder import Encoder


class StandIn(Encoder):
    """A tile's features are its first pixels. `spans` holds when each batch was worked on."""

    def __init__(self, *arguments: object, seconds: float = 0.0, log: Path | None = None) -> None:
        self.spans: list[tuple[float, float]] | None = None
        super().__init__(*arguments)
        self.accelerated, self._resizes, self._seconds, self._log, self.spans = True, True, seconds, log, []

    def start(self, images: Tensor, resized: bool = True, reduced: object = None) -> Callable[[], np.ndarray]:
        if self.spans is None:
            return super().start(images, resized, reduced)
        begins = max(time.monotonic(), self.spans[-1][1] if self.spans else 0)
        self.spans.append((begins, ends := begins + self._seconds))
        if self._log:
            with self._log.open("a") as log:
                print(begins, ends, file=log)

        def result() -> np.ndarray:
            time.sleep(max(0, ends - time.monotonic()))
            return images.flatten(1)[:, : self.width].float().numpy()  # Late, as a GPU reads its buffer.

        return result


def environment(folder: Path, seconds: float) -> dict[str, str]:
    """Return the variables under which a job's worker uses the stand-in, and logs its batches to spans.txt."""
    (folder / "sitecustomize.py").write_text(
        "import sys\n"
        "if any(word.endswith('workers.process') for word in sys.orig_argv):\n"
        f"    import stand_in; stand_in.install({seconds}, {str(folder / 'spans.txt')!r})\n"
    )
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [folder, Path(__file__).parent]))}


def install(seconds: float, log: str) -> None:
    feed.Encoder = lambda *arguments: StandIn(*arguments, seconds=seconds, log=Path(log))
