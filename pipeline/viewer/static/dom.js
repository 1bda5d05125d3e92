// Building elements and formatting numbers. Users' words only ever become text and attribute values, never markup.

/** Build an element, as in el("a.button", {href}, "Open"). Children that are false, null or empty are left out. */
export function el(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return fill(Object.assign(element, properties), ...children);
}

/** Replace an element's children, and return it. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** A message in a box. `kind` is "info", "warn" or "bad". */
export function notice(text, kind = "warn") {
  return el(`p.notice.${kind}`, {}, text);
}

/** "1 slide", "1,200 slides". */
export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

export function percent(share) {
  if (share > 0.995) return ">99%";
  if (share < 0.005) return "<1%";
  return `${Math.round(100 * share)}%`;
}

/** Text stays as it is, and a number gets three figures. */
export function brief(value) {
  if (typeof value !== "number") return value ?? "";
  const format = Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 };
  return value.toLocaleString("en", format);
}

/** A number to two figures, with its sign. */
export function signed(value) {
  const size = brief(Number(Math.abs(value).toPrecision(2)));
  if (value === 0) return size;
  return value > 0 ? `+${size}` : `−${size}`;
}

export function clamp(value, low, high) {
  return Math.min(high, Math.max(low, value));
}
