// The address holds the state of the page: its run, filters, slide, view and layers. So reload, Back and links work.

/** The state in the present address, such as {run: "deltamil", slide: "s01"}. */
export function address() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

/** Return the present address with some changes. Null drops a key. */
function link(changes) {
  const state = address();
  if ("slide" in changes) {
    delete state.at;
    delete state.tile;
  }
  const entries = Object.entries({ ...state, ...changes }).filter(([, value]) => value !== null);
  return `#${new URLSearchParams(entries)}`;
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

/** Make an anchor lead to these changes, and keep whatever else is in the address at the time when it is used. */
export function linked(anchor, changes) {
  function refresh() {
    anchor.href = link(changes);
  }
  for (const event of ["pointerdown", "focus", "click"]) anchor.addEventListener(event, refresh);
  refresh();
  return anchor;
}

/** The present address in full, with the token that someone else's browser needs. */
export function addressToShare(token) {
  const query = token ? `?${new URLSearchParams({ token })}` : "";
  return `${location.origin}/${query}${location.hash}`;
}
