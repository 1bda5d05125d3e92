// What is known of the slide: its prediction, its warnings and the patient's other slides.

import { linked } from "../address.js";
import { ofSlide, url } from "../api.js";
import { brief, count, el, fill, notice, percent } from "../dom.js";
import { flags } from "../rows.js";
import { shared } from "../shared.js";

const MOST_CLASSES = 5;

export function summary(id, signal) {
  const element = el("section.summary");
  shared.watch(["cohort", "review"], signal, () => {
    const { run, slides = [] } = shared.cohort ?? {};
    const row = slides.find((each) => each.id === id);
    fill(element, el("h1", {}, id), row && details(row, run, slides));
  });
  return element;
}

function details(row, run, slides) {
  const others = slides.filter((each) => row.patient && each.patient === row.patient && each !== row);
  const facts = [
    row.patient && `Patient ${row.patient}`,
    row.tiles != null && count(row.tiles, "tile"),
    row.area && `${brief(row.area)} mm²`,
    row.status !== "done" && row.status,
  ];
  return [
    el("p.quiet", {}, facts.filter(Boolean).join(" · ")),
    row.prediction != null && prediction(row, run),
    el("p.flags", {}, flags(row)),
    row.progress && notice(row.progress, "info"),
    row.warnings.map((text) => notice(text, row.status === "failed" ? "bad" : "warn")),
    others.length > 0 && [
      el("h2", {}, "The patient's other slides"),
      el("div.gallery.siblings", {}, others.map(sibling)),
    ],
  ];
}

function prediction(row, run) {
  const chances = Object.entries(row.chances ?? {})
    .sort(([, a], [, b]) => b - a)
    .slice(0, MOST_CLASSES);
  const pair = (title, value, remark) => el("div", {}, el("span.quiet", {}, title), el("b", {}, brief(value)), remark);
  const whose = run.level === "patient" ? "this patient" : "this slide";
  const by =
    row.fold == null ? "By all folds' models together" : `By the model of fold ${row.fold}, which never saw ${whose}`;
  return el(
    "div.prediction",
    {},
    el(
      "div.verdict",
      {},
      pair("Prediction", row.prediction, row.remark),
      row.truth != null && pair("Truth", row.truth),
    ),
    chances.map(([name, chance]) =>
      el("div.chance", {}, el("span", { title: name }, name), el("meter", { value: chance }), percent(chance)),
    ),
    el(
      "p.quiet.fine",
      {},
      `${by}${run.level === "patient" ? ", from all of their slides" : ""}.`,
      run.covariates && " It also uses the covariates, which the maps leave out.",
    ),
  );
}

function sibling({ id, version }) {
  const picture = version
    ? el("img", { alt: "", src: url(ofSlide(id, "thumbnail.jpg"), { version }) })
    : el("span.no-picture");
  return linked(el("a", { title: id }, picture, el("span", {}, id)), { slide: id });
}
