"""The addresses. `run` in a query chooses the run whose slides are meant; without it, they are the latest job's."""

from pathlib import Path
from typing import Annotated

from flask import Flask, Response, jsonify, render_template, request
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from wsi_pipeline.runner.console import shown
from wsi_pipeline.runner.job import running_jobs
from wsi_pipeline.runner.records import Json
from wsi_pipeline.stages.common.errors import PipelineError
from wsi_pipeline.viewer.access import guard
from wsi_pipeline.viewer.cohort import Cohorts
from wsi_pipeline.viewer.layers import model_layers, polygons, slide_layers
from wsi_pipeline.viewer.next_commands import review_commands
from wsi_pipeline.viewer.pictures import Pictures, jpeg, preview, thumbnail
from wsi_pipeline.viewer.results import Results, Selection, Unknown
from wsi_pipeline.viewer.review import Review
from wsi_pipeline.viewer.similar import similar_tiles

STATIC = Path(__file__).with_name("static")


class Exclusion(BaseModel):
    note: Annotated[str, Field(max_length=2000, pattern=r"^[^\x00]*$")] = ""


class Region(BaseModel):
    outline: Annotated[list[tuple[FiniteFloat, FiniteFloat]], Field(min_length=3, max_length=20_000)]


def build_app(results: Results, token: str | None) -> Flask:
    app = Flask(__name__, template_folder=".")
    app.json.sort_keys = False  # type: ignore[attr-defined]
    guard(app, token)
    pictures = Pictures(results.whereabouts)
    _add_cohort(app, results)
    _add_pictures(app, results, pictures)
    _add_layers(app, results, pictures)
    _add_review(app, results)

    @app.errorhandler(PipelineError)
    @app.errorhandler(OSError)
    def explain_failure(error: Exception) -> tuple[Response, int]:
        return jsonify(error=str(error)), 404 if isinstance(error, Unknown) else 409

    @app.errorhandler(ValidationError)
    def refuse(error: ValidationError) -> tuple[Response, int]:
        return jsonify(
            error="; ".join(f"{each['loc'][0]}: {each['msg']}" for each in error.errors() if each["loc"])
        ), 400

    return app


def _selection(results: Results, slide: str | None = None) -> Selection:
    """Without `run`, a slide that the latest job was not given is looked for in the first run that is shown."""
    selection = results.selection(request.args.get("run", ""))
    if slide and slide not in selection and "run" not in request.args:
        return results.selection(results.with_predictions(None))
    return selection


def _add_cohort(app: Flask, results: Results) -> None:
    cohorts = Cohorts()

    @app.get("/")
    def page() -> str:
        modules = [path.relative_to(STATIC) for path in STATIC.rglob("*.js") if path.parent.name != "openseadragon"]
        return render_template("index.html", modules=sorted(path.as_posix() for path in modules))

    @app.get("/api/folder")
    def folder() -> Json:
        runs = results.runs().values()
        comparison = {each.name: other.name for other in runs if other.members for each in runs if other.compares(each)}
        return {
            "name": shown(results.folder.root),
            "mark": results.mark(),
            "first": results.with_predictions(None),
            "runs": [
                {"name": each.name, "kind": each.kind, "comparison": comparison.get(each.name)}
                for each in runs
                if each.predicts
            ],
            "jobs": [
                {"job": job.job, "host": job.host, "started": job.started} for job in running_jobs(results.folder)
            ],
        }

    @app.get("/api/cohort")
    def cohort() -> Json:
        return cohorts.table(_selection(results), bool(running_jobs(results.folder)))


def _add_pictures(app: Flask, results: Results, pictures: Pictures) -> None:
    def picture(content: bytes) -> Response:
        kept = {"Cache-Control": "private, max-age=600"} if request.args.get("version") else {}
        return Response(content, mimetype="image/jpeg", headers=kept)

    @app.get("/slides/<slide>.dzi")
    def descriptor(slide: str) -> Response:
        return Response(pictures.zoom(_selection(results, slide), slide).descriptor(), mimetype="application/xml")

    @app.get("/slides/<slide>_files/<int:level>/<int:column>_<int:row>.jpeg")
    def zoom_tile(slide: str, level: int, column: int, row: int) -> Response:
        if (pixels := pictures.zoom(_selection(results, slide), slide).tile(level, column, row)) is None:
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
        return model_layers(_selection(results), slide) or {"busy": True}

    @app.get("/api/slides/<slide>/tiles/<int:tile>/similar/<int:start>")
    def similar(slide: str, tile: int, start: int) -> Json:
        return similar_tiles(_selection(results), pictures, slide, tile, start)


def _add_review(app: Flask, results: Results) -> None:
    review = Review(results.folder)

    @app.get("/api/review")
    def summary() -> Json:
        commands = review_commands(review, _selection(results))
        return {"excluded": list(review.excluded().items()), "regions": review.with_regions(), "commands": commands}

    @app.route("/api/slides/<slide>/exclusion", methods=["PUT", "DELETE"])
    def exclusion(slide: str) -> Json:
        note = Exclusion.model_validate(request.json).note if request.method == "PUT" else None
        review.exclude(_selection(results).slide(slide).id, note)
        return summary()

    @app.route("/api/slides/<slide>/regions", methods=["GET", "POST"])
    @app.delete("/api/slides/<slide>/regions/<int:number>")
    def regions(slide: str, number: int | None = None) -> Json:
        found = _selection(results).slide(slide)
        if request.method == "POST":
            review.add_region(found, Region.model_validate(request.json).outline)
        elif number is not None:
            review.remove_region(found, number)
        return {"regions": polygons(review.regions(found))}
