"""Heatmaps of the predictions that were most wrong."""

import numpy as np

from wsi_pipeline.files import Record
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.reporting.charts import picture
from wsi_pipeline.reporting.pages import data_uri
from wsi_pipeline.stages.extract.store import DamagedStore
from wsi_pipeline.stores import store_attributes
from wsi_pipeline.training.runs import Part, Run

MOST_MISTAKES = 6


def mistake_heatmaps(folder: OutputFolder, run: Run) -> list[Record]:
    """Return a caption for each, and a heatmap on the stored preview where there can be one. No slide is read."""
    worst = sorted((each for part in run.parts for each in _mistakes(run, part)), key=lambda each: -each[0])
    cards, attender = [], None
    for _, part, row, caption in worst[:MOST_MISTAKES]:
        sample, features = part.samples[row], run.record["features"]["name"]
        cards.append(card := {"id": sample.id, "caption": caption, "source": None})
        stores = {slide: store_attributes(folder.store(features, slide)) or {} for slide in sample.slides}
        if all(attributes.get("has_coords") for attributes in stores.values()):
            from wsi_pipeline.reporting.attending import Attender
            from wsi_pipeline.reporting.scenes import Scene
            from wsi_pipeline.stages.explain.heatmap import single_heatmap

            attender = attender or Attender(folder, run, "cpu")
            try:
                slide = max(attender.attend(part, sample).slides, key=lambda slide: slide.weights.sum())
            except DamagedStore as error:
                card["caption"] = f"{caption}. No heatmap: {error}"
                continue
            if tiles := Scene(folder, slide.id, stores[slide.id]).tile_map(slide):
                card["source"] = data_uri(picture(single_heatmap(tiles), "jpeg"), "image/jpeg")
    return cards


def _mistakes(run: Run, part: Part) -> list[tuple[float, Part, int, str]]:
    """Return how wrong each wrong prediction is, and why."""
    found = []
    rows = [(row, part.samples[row], part.output[row]) for row in part.scored_rows]
    for row, sample, output in rows:
        if run.task == "classification":
            if (name := run.classes[int(output.argmax())]) != sample.label:
                found.append(
                    (float(output.max()), part, row, f"{sample.label}, called {name} with p = {output.max():.3f}")
                )
        elif run.task == "regression":
            found.append((abs(float(output - sample.value)), part, row, f"{sample.value:.4g}, predicted {output:.4g}"))
        elif sample.event:
            outlived = np.array([risk > output for _, other, risk in rows if (other.time or 0) > (sample.time or 0)])
            if outlived.sum() > len(outlived) / 2:
                later = f"{outlived.sum()} of the {len(outlived)} in its fold who lasted longer"
                caption = f"event at {sample.time:g}, yet at lower risk than {later}"
                found.append((outlived.sum() / len(rows), part, row, caption))
    return found
