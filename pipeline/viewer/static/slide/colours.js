// Colour scales. Each is a list of CSS colours, and a heat is a tile's place in one.

const STEPS = 129;
const VIRIDIS = [
  [68, 1, 84, 1],
  [59, 82, 139, 1],
  [33, 145, 140, 1],
  [94, 201, 98, 1],
  [253, 231, 37, 1],
];
// A tile that says nothing stays clear. Orange-red stands out on eosin where a plain red would not.
const COLD_TO_HOT = [
  [8, 70, 200, 1],
  [40, 130, 235, 0.7],
  [150, 190, 240, 0],
  [255, 190, 110, 0],
  [255, 110, 0, 0.75],
  [220, 20, 0, 1],
];

function scale(colours, places) {
  return Array.from({ length: STEPS }, (_, step) => {
    const share = step / (STEPS - 1);
    const next = Math.max(
      1,
      places.findIndex((place) => place >= share),
    );
    const along = (share - places[next - 1]) / (places[next] - places[next - 1]);
    const [red, green, blue, alpha] = colours[next].map(
      (to, part) => colours[next - 1][part] * (1 - along) + to * along,
    );
    return `rgb(${red | 0} ${green | 0} ${blue | 0} / ${alpha.toFixed(3)})`;
  });
}

const ATTENTION = scale(VIRIDIS, [0, 0.25, 0.5, 0.75, 1]);
const EVIDENCE = scale(COLD_TO_HOT, [0, 0.3, 0.499, 0.501, 0.7, 1]);

function heat(colours, values, low, high) {
  const steps = Uint8Array.from(values, (value) =>
    Math.round((STEPS - 1) * Math.min(1, Math.max(0, (value - low) / (high - low)))),
  );
  return { colourOf: (tile) => colours[steps[tile]], gradient: `linear-gradient(to right, ${colours})` };
}

export const attentionHeat = (percentiles) => heat(ATTENTION, percentiles, 0, 100);
export const evidenceHeat = (values, strong) => heat(EVIDENCE, values, -strong, strong);
