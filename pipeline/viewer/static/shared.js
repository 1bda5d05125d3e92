// What both pages know, and a way to hear when it changes. Each value is null until the server has sent it.

class Shared extends EventTarget {
  /** The output folder: its runs and its jobs. */
  folder = null;
  /** The chosen run and its slides. */
  cohort = null;
  /** Why the cohort cannot be read. */
  problem = null;
  /** {excluded: a Map of slides to notes, withRegions: a Set of slides, problem: why it cannot be read}. */
  review = null;

  set(values) {
    Object.assign(this, values);
    for (const name of Object.keys(values)) this.dispatchEvent(new Event(name));
  }

  /** Call the listener now, and whenever one of these values changes, until `signal` says that the page is left. */
  watch(names, signal, listener) {
    for (const name of names) this.addEventListener(name, listener, { signal });
    listener();
  }
}

export const shared = new Shared();
