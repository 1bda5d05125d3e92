// Building elements. Users' words only ever become text nodes and attribute values, never markup.

/** el("a.button", {href}, "Open"). Children that are false, null or empty are left out. */
export function el(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return fill(Object.assign(element, properties), ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

export const notice = (text, kind = "warn") => el(`p.notice.${kind}`, {}, text);

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function percent(share) {
  return share > 0.995 ? ">99%" : share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`;
}

/** Text stays as it is, and a number gets three figures. */
export function brief(value) {
  if (typeof value !== "number") return value ?? "";
  return value.toLocaleString(
    "en",
    Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 },
  );
}

export const signed = (value) =>
  (value > 0 ? "+" : value < 0 ? "−" : "") + brief(Number(Math.abs(value).toPrecision(2)));
