"""A user's program, written against the released Python API. It prints what it finds, less paths and timings."""

import dataclasses
import json
import sys

import zarr

import wsi_pipeline

encoder = {"extractor": sys.argv[1], "weights": sys.argv[2], "tile_size": 256}
training = {"labels": "labels.csv", "target": "label", "folds": 2, "epochs": 1}

segmented, tiled = wsi_pipeline.segment("slides"), wsi_pipeline.tile(["slides"], tile_size=256)
result = wsi_pipeline.run("slides", aggregator="mean", settings={"evidence.coverage": 0.8}, **encoder, **training)
store = zarr.open_group(result.features[0] / f"{result.slides[0].id}.zarr", mode="r")
compared = wsi_pipeline.compare(aggregators=["mean", "max"], **training)
predicted = wsi_pipeline.predict("slides/s00.svs", model=result.runs[0] / "model")
explained = wsi_pipeline.explain("s00", name="mean", retention=False)
exported = wsi_pipeline.export_features("theirs", "trident")
imported = wsi_pipeline.import_features("theirs", "back", out="other")
try:
    wsi_pipeline.train(labels="labels.csv", target="missing")
except wsi_pipeline.UsageError as error:
    refusal = isinstance(error, wsi_pipeline.PipelineError)

results = [segmented, tiled, result, compared, predicted, explained, exported, imported]
found = {
    "slides": [[dataclasses.asdict(slide) for slide in each.slides] for each in results],
    "runs": [[run.name for run in each.runs] for each in results],
    "failed": [each.failed for each in results],
    "metrics": {name: sorted(metric) for name, metric in result.metrics.items()},
    "set": result.features[0].name.rpartition("-")[0],  # A new folder's key covers the current ink rule.
    "store": [store["features"].shape, *(store.attrs[name] for name in ("footprint", "extractor"))],
    "status": [(slide.id, slide.status, slide.tiles) for slide in wsi_pipeline.status()],
    "report": str(wsi_pipeline.report(name="mean")),
    "clean": wsi_pipeline.clean(),
    "refusal": refusal,
}
print(json.dumps(found))
