"""The viewer's addresses. `run` in a query chooses the run whose slides are meant; without it, the latest job's."""

from pathlib import Path
from typing import Annotated

from flask import Flask, Response, jsonify, render_template, request
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from wsi_pipeline.features.masking.review import Review
from wsi_pipeline.runner.console import shown
from wsi_pipeline.runner.job import running_jobs
from wsi_pipeline.runner.records import Json
from wsi_pipeline.stages.common.errors import PipelineError
from wsi_pipeline.viewer.access import guard
from wsi_pipeline.viewer.cohort import CohortTable
from wsi_pipeline.viewer.jobs import JobWatcher
from wsi_pipeline.viewer.layers import StillComputing, case_page, model_layers, slide_layers
from wsi_pipeline.viewer.pictures import Pictures, jpeg, preview, thumbnail
from wsi_pipeline.viewer.regions import SlideRegions
from wsi_pipeline.viewer.results import Results, Selection, Unknown, version_of
from wsi_pipeline.viewer.similar import similar_tiles

STATIC = Path(__file__).with_name("static")


class ExclusionRequest(BaseModel):
    note: Annotated[str, Field(max_length=2000, pattern=r"^[^\x00]*$")] = ""


class RegionRequest(BaseModel):
    outline: Annotated[list[tuple[FiniteFloat, FiniteFloat]], Field(min_length=3, max_length=20_000)]
    example_of: Annotated[str, Field(max_length=60, pattern=r"^[^,:\x00]*$")] = ""


def build_app(results: Results, token: str | None) -> Flask:
    """Return the web application for an output folder. With a `token`, it answers only requests that carry it."""
    app = Flask(__name__, template_folder=".")
    app.json.sort_keys = False  # type: ignore[attr-defined]
    guard(app, token)
    pictures = Pictures(results.finder)
    review = Review(results.folder)
    _add_cohort(app, results, review, token)
    _add_pictures(app, results, pictures)
    _add_layers(app, results, pictures)
    _add_review(app, results, review)

    @app.errorhandler(PipelineError)
    @app.errorhandler(OSError)
    def explain_failure(error: Exception) -> tuple[Response, int]:
        return jsonify(error=str(error)), 404 if isinstance(error, Unknown) else 409

    @app.errorhandler(ValidationError)
    def refuse(error: ValidationError) -> tuple[Response, int]:
        faults = [f"{fault['loc'][0] if fault['loc'] else 'request'}: {fault['msg']}" for fault in error.errors()]
        return jsonify(error="; ".join(faults)), 400

    return app


def _selection(results: Results, slide: str | None = None) -> Selection:
    """Without `run`, a slide that the latest job was not given is looked for in the first run that is shown."""
    selection = results.selection(request.args.get("run", ""))
    if slide and slide not in selection and "run" not in request.args:
        return results.selection(results.run_to_show(None))
    return selection


def _add_cohort(app: Flask, results: Results, review: Review, token: str | None) -> None:
    table = CohortTable()
    jobs = JobWatcher(results.folder)

    @app.get("/")
    def page() -> str:
        modules = [path.relative_to(STATIC) for path in STATIC.rglob("*.js") if path.parent.name != "openseadragon"]
        return render_template("index.html", modules=sorted(path.as_posix() for path in modules))

    @app.get("/api/folder")
    def folder() -> Json:
        runs = results.runs().values()
        comparisons = [run for run in runs if run.members]
        comparison_of = {run.name: other.name for other in comparisons for run in runs if other.compares(run)}
        return {
            "name": shown(results.folder.root),
            "results_version": results.version(),
            "review_version": version_of(review.table, review.regions_folder, review.examples_folder),
            "first": results.run_to_show(None),
            "runs": [
                {"name": run.name, "kind": run.kind, "comparison": comparison_of.get(run.name)}
                for run in runs
                if run.predicts
            ],
            "jobs": jobs.describe(),
            "token": token,  # for "Copy link". Whoever is answered has it already.
        }

    @app.get("/api/cohort")
    def cohort() -> Json:
        return table.read(_selection(results), job_is_running=bool(running_jobs(results.folder)))


def _add_pictures(app: Flask, results: Results, pictures: Pictures) -> None:
    def picture(content: bytes) -> Response:
        headers = {"Cache-Control": "private, max-age=600"} if request.args.get("version") else {}
        return Response(content, mimetype="image/jpeg", headers=headers)

    @app.get("/slides/<slide>.dzi")
    def descriptor(slide: str) -> Response:
        return Response(pictures.zoom(_selection(results, slide), slide).descriptor(), mimetype="application/xml")

    @app.get("/slides/<slide>_files/<int:level>/<int:column>_<int:row>.jpeg")
    def zoom_tile(slide: str, level: int, column: int, row: int) -> Response:
        pixels = pictures.zoom(_selection(results, slide), slide).tile(level, column, row)
        if pixels is None:
            raise Unknown(f"{slide} has no tile {column}_{row} at level {level}.")
        return picture(jpeg(pixels))

    @app.get("/api/slides/<slide>/preview.jpg")
    def stored_preview(slide: str) -> Response:
        return picture(preview(_selection(results).slide(slide)))

    @app.get("/api/slides/<slide>/thumbnail.jpg")
    def small_preview(slide: str) -> Response:
        return picture(thumbnail(_selection(results).slide(slide)))

    @app.get("/api/slides/<slide>/tiles/<int:tile>.jpg")
    def square(slide: str, tile: int) -> Response:
        return Response(pictures.square(_selection(results), slide, tile), mimetype="image/jpeg")


def _add_layers(app: Flask, results: Results, pictures: Pictures) -> None:
    @app.get("/api/slides/<slide>/layers")
    def layers(slide: str) -> Json:
        return slide_layers(_selection(results), slide, pictures)

    @app.get("/api/slides/<slide>/maps")
    def maps(slide: str) -> Json:
        try:
            return model_layers(_selection(results), slide)
        except StillComputing:
            return {"busy": True}

    @app.get("/api/slides/<slide>/case.html")
    def case(slide: str) -> str:
        return case_page(_selection(results), slide, results.finder)

    @app.get("/api/slides/<slide>/tiles/<int:tile>/similar/<int:start>")
    def similar(slide: str, tile: int, start: int) -> Json:
        return similar_tiles(_selection(results), pictures, slide, tile, start)


def _add_review(app: Flask, results: Results, review: Review) -> None:
    drawn = "/api/slides/<slide>/<any(regions, examples):kind>"

    def regions_of(slide: str, kind: str) -> SlideRegions:
        return SlideRegions(review, _selection(results).slide(slide), are_examples=kind == "examples")

    @app.get("/api/review")
    def summary() -> Json:
        return {"excluded": list(review.excluded().items()), "regions": review.slides_with_regions()}

    @app.put("/api/slides/<slide>/exclusion")
    def exclude(slide: str) -> Json:
        note = ExclusionRequest.model_validate(request.json).note
        review.exclude(_selection(results).slide(slide).id, note)
        return {}

    @app.delete("/api/slides/<slide>/exclusion")
    def take_back(slide: str) -> Json:
        review.take_back(_selection(results).slide(slide).id)
        return {}

    @app.get(drawn)
    def regions(slide: str, kind: str) -> Json:
        return regions_of(slide, kind).describe()

    @app.post(drawn)
    def add_region(slide: str, kind: str) -> Json:
        asked = RegionRequest.model_validate(request.json)
        region = regions_of(slide, kind).add(asked.outline, asked.example_of.strip())
        return {"id": region.id, "number": region.number}

    @app.put(drawn)
    def restore_region(slide: str, kind: str) -> Json:
        region = regions_of(slide, kind).restore(request.get_json())
        return {"id": region.id, "number": region.number}

    @app.delete(f"{drawn}/<region_id>")
    def remove_region(slide: str, kind: str, region_id: str) -> Json:
        removed = regions_of(slide, kind).remove(region_id)
        return {"feature": removed and removed.feature}
