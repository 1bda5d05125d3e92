// The address is the state of the page: its run, filters, slide, view and layers. So reload and Back just work.

export const address = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

const OF_ONE_SLIDE = { at: null, tile: null };

/** Return the present address with some changes. Null drops a key. */
export function link(changes) {
  const next = { ...address(), ...("slide" in changes && OF_ONE_SLIDE), ...changes };
  return `#${new URLSearchParams(Object.entries(next).filter(([, value]) => value !== null))}`;
}

/** Go somewhere that Back returns from. */
export function go(changes) {
  location.hash = link(changes);
}

/** Change the present address, with no new entry in the history. */
export function amend(changes) {
  history.replaceState(null, "", link(changes));
  dispatchEvent(new Event("hashchange"));
}

/** A link that keeps whatever else is in the address at the time when it is used. */
export function linked(anchor, changes) {
  const refresh = () => (anchor.href = link(changes));
  for (const event of ["pointerdown", "focus", "click"]) anchor.addEventListener(event, refresh);
  refresh();
  return anchor;
}
