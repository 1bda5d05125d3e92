"""An output folder's review: the slides and regions that someone chose, in the viewer, to leave out.

It is kept as plain files in review/, and changes no result until a command is given `--review`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import plain_text, read_table, write_csv

COLUMNS = ("slide_id", "note")


@dataclass(frozen=True)
class Review:
    """The files of a review: a table of excluded slides, and a GeoJSON file for each slide with regions."""

    folder: OutputFolder

    @property
    def root(self) -> Path:
        return self.folder.root / "review"

    @property
    def table(self) -> Path:
        return self.root / "excluded.csv"

    @property
    def regions_folder(self) -> Path:
        return self.root / "regions"

    @property
    def examples_folder(self) -> Path:
        """Holds the regions that were drawn for `select`. No review leaves their tiles out."""
        return self.root / "examples"

    def examples_file(self, slide: str) -> Path:
        return self.examples_folder / f"{slide}.geojson"

    def region_file(self, slide: str) -> Path:
        return self.regions_folder / f"{slide}.geojson"

    def slides_with_regions(self) -> list[str]:
        return sorted(path.stem for path in self.regions_folder.glob("*.geojson"))

    def excluded(self) -> dict[str, str]:
        """Return each excluded slide's note."""
        return {slide: row.get("note", "") for slide, row in self._rows().items()}

    def exclude(self, slide: str, note: str) -> None:
        """Exclude a slide, or change its note. Columns that a person has added to the table stay."""
        with self.changing():
            rows = self._rows()
            rows[slide] = rows.get(slide, {"slide_id": slide}) | {"note": note}
            self._write(rows)

    def take_back(self, slide: str) -> None:
        """Exclude a slide no longer."""
        with self.changing():
            rows = self._rows()
            rows.pop(slide, None)
            self._write(rows)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the lock under which the files are read and written again. Several viewers may share a review."""
        self.folder.prepare()
        with self.folder.lock("notes", "review"):
            yield

    def require(self) -> None:
        """Refuse `--review` where nobody has reviewed, as when `--out` names the wrong folder."""
        if not self.root.is_dir():
            raise UsageError(
                f"--review: {self.folder.root} has no review. Make one in `wsi-pipeline view`, or check --out."
            )

    def _rows(self) -> dict[str, dict[str, str]]:
        if not self.table.exists():
            return {}
        table = read_table(self.table, COLUMNS)
        headers = [_usual_spelling(name) for name in table.names]
        rows = {}
        for id_cell, cells in zip(table.column("slide_id"), table.rows, strict=True):
            slide = plain_text(id_cell)
            if slide:
                rows[slide] = dict(zip(headers, map(plain_text, cells), strict=True)) | {"slide_id": slide}
        return rows

    def _write(self, rows: dict[str, dict[str, str]]) -> None:
        text = write_csv([rows[slide] for slide in sorted(rows)])
        write_atomic(self.table, text or f"{','.join(COLUMNS)}\n")


def review_exclusions(folder: OutputFolder) -> list[str]:
    """Return the ids of the slides that `--review` leaves out. They may belong to any of the folder's cohorts."""
    review = Review(folder)
    review.require()
    return list(review.excluded())


def _usual_spelling(header: str) -> str:
    """Return `slide_id` for "Slide ID". A column that is not one of ours keeps its name."""
    usual = header.lower().replace(" ", "_")
    return usual if usual in COLUMNS else header
