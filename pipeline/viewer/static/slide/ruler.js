// The scale bar, and the magnifications of a microscope.

import { brief, el } from "../dom.js";

const LONGEST_BAR = 130;
const OBJECTIVES = [2.5, 5, 10, 20, 40];
const MICRONS_AT_X1 = 10; // for one pixel, so ×20 is 0.5

export function ruler(stage, mpp) {
  const [bar, power] = [el("div.scale-bar"), el("span.power")];
  const zoomTo = (objective) => {
    const [x, y] = stage.at;
    stage.show([x, y, (stage.viewer.container.clientWidth * MICRONS_AT_X1) / objective / mpp]);
  };
  const offered = OBJECTIVES.filter((objective) => mpp && objective < (1.3 * MICRONS_AT_X1) / mpp);
  const buttons = el(
    "div.buttons.floating",
    {},
    el("button", { title: "Key: 0", onclick: () => stage.show(stage.around(stage.home)) }, "Fit"),
    offered.map((objective) => el("button", { onclick: () => zoomTo(objective) }, `×${objective}`)),
  );

  function update() {
    const perPixel = (mpp ?? 1) / stage.sight.scale;
    const decade = 10 ** Math.floor(Math.log10(LONGEST_BAR * perPixel));
    const length = decade * [5, 2, 1].find((step) => step * decade <= LONGEST_BAR * perPixel * 1.001);
    bar.style.width = `${length / perPixel}px`;
    bar.textContent = !mpp ? `${brief(length)} px` : length < 1000 ? `${brief(length)} µm` : `${length / 1000} mm`;
    power.textContent = mpp ? `×${Number((MICRONS_AT_X1 / perPixel).toPrecision(2))}` : "";
  }

  for (const event of ["viewport-change", "after-resize"]) stage.on(event, update);
  update();
  return el("div.ruler", {}, el("div.scale.floating", {}, bar, power), buttons);
}
