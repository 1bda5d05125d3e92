"""Heatmaps of the predictions that were most wrong."""

from wsi_pipeline.files import Record
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.reporting.pages import data_uri
from wsi_pipeline.stages.evaluate.drawing import picture
from wsi_pipeline.stages.explain.verdicts import worst_mistakes
from wsi_pipeline.stages.extract.store import DamagedStore
from wsi_pipeline.stores import store_attributes
from wsi_pipeline.training.runs import Run


def mistake_heatmaps(folder: OutputFolder, run: Run) -> list[Record]:
    """Return a caption for each, and a heatmap on the stored preview where there can be one. No slide is read."""
    cards, attender = [], None
    for _, part, row, caption in worst_mistakes(run.task, run.predictions):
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
