// What is known of the slide: its name and prediction, which stay in sight, then its warnings and its patient.

import { linked } from "../address.js";
import { slidePath, url } from "../api.js";
import { flagBadges } from "../cohort/rows.js";
import { slideName } from "../cohort/table.js";
import { brief, count, el, fill, notice, percent } from "../dom.js";
import { shared } from "../shared.js";

const MOST_CLASSES = 5;

export function slideSummary(id, signal) {
  const headline = el("section.headline");
  const details = el("section.summary");
  shared.watch(["cohort", "review"], signal, () => {
    const { run, slides = [] } = shared.cohort ?? {};
    const row = slides.find((slide) => slide.id === id);
    const isPredicted = row?.prediction != null;
    fill(headline, el("h1", {}, slideName(id)), isPredicted && verdict(row), row && el("p.flags", {}, flagBadges(row)));
    fill(details, isPredicted && predictionDetails(row, run), row && slideDetails(row, slides));
  });
  return { headline, details };
}

function verdict({ prediction, remark, truth }) {
  const entry = (title, value, more) => el("div", {}, el("span.quiet", {}, title), el("b", {}, brief(value)), more);
  return el("div.verdict", {}, entry("Prediction", prediction, remark), truth != null && entry("Truth", truth));
}

function predictionDetails(row, run) {
  const likeliest = Object.entries(row.chances ?? {})
    .sort(([, a], [, b]) => b - a)
    .slice(0, MOST_CLASSES);
  const bars = likeliest.map(([name, chance]) =>
    el("div.chance", {}, el("span", { title: name }, name), el("meter", { value: chance }), percent(chance)),
  );
  const sentences = [`This run predicts ${run.target}.`];
  if (row.fold != null) sentences.push(`The model is that of fold ${row.fold}, which held this ${run.level} out.`);
  if (run.level === "patient") sentences.push("It reads all of the patient's slides together.");
  if (run.covariates) sentences.push("It also uses the covariates, which the maps leave out.");
  const page = el("a", { href: url(slidePath(row.id, "case.html")), target: "_blank" }, "Case page, to print");
  return el("div.prediction", {}, bars, el("p.quiet.fine", {}, sentences.join(" "), " ", page));
}

function slideDetails(row, slides) {
  const facts = [
    row.patient && `Patient ${row.patient}`,
    row.tiles != null && count(row.tiles, "tile"),
    row.area && `${brief(row.area)} mm²`,
    row.status !== "done" && row.status,
  ];
  const others = slides.filter((slide) => row.patient && slide.patient === row.patient && slide !== row);
  return [
    el("p.quiet.fine", {}, facts.filter(Boolean).join(" · ")),
    row.progress && notice(row.progress, "info"),
    row.warnings.map((text) => notice(text, row.status === "failed" ? "bad" : "warn")),
    others.length > 0 && [
      el("h2", {}, "The patient's other slides"),
      el("div.gallery.siblings", {}, others.map(otherSlide)),
    ],
  ];
}

function otherSlide({ id, version }) {
  const picture = version
    ? el("img", { alt: "", src: url(slidePath(id, "thumbnail.jpg"), { version }) })
    : el("span.no-picture");
  return linked(el("a", { title: id }, picture, el("span", {}, id)), { slide: id });
}
