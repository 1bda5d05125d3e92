// What both pages know: the folder, the chosen run's table and the review. Each is null until it has come.

class Shared extends EventTarget {
  folder = null;
  cohort = null;
  review = null;
  problem = null;
  /** The excluded slides' notes. */
  excluded = new Map();

  set(values) {
    Object.assign(this, values);
    if ("review" in values) this.excluded = new Map(this.review?.excluded);
    for (const name of Object.keys(values)) this.dispatchEvent(new Event(name));
  }

  /** Call now, and whenever one of these changes, until the page is left. */
  watch(names, signal, listener) {
    for (const name of names) this.addEventListener(name, listener, { signal });
    listener();
  }
}

export const shared = new Shared();
