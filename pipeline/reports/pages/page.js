// Sorts a table when one of its headings is clicked, and filters whatever a search box names in data-filters.

const alphabet = new Intl.Collator("en", { numeric: true });

function sortBy(header) {
  const descending = header.ariaSort === "ascending";
  for (const other of header.parentNode.children) other.ariaSort = null;
  header.ariaSort = descending ? "descending" : "ascending";

  function compare(first, second) {
    const a = first.cells[header.cellIndex].textContent;
    const b = second.cells[header.cellIndex].textContent;
    if (a === "" || b === "") return (a === "") - (b === ""); // Empty cells come last, either way.
    const difference = isNaN(a - b) ? alphabet.compare(a, b) : a - b;
    return descending ? -difference : difference;
  }
  const body = header.closest("table").tBodies[0];
  body.append(...[...body.rows].sort(compare));
}

function filterBy(input) {
  const terms = input.value.toLowerCase().split(/\s+/);
  for (const item of document.querySelectorAll(input.dataset.filters)) {
    const parts = item.cells ? [...item.cells] : [item];
    const text = parts.map((part) => part.textContent.toLowerCase()).join(" ");
    item.hidden = !terms.every((term) => text.includes(term));
  }
}

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => sortBy(button.closest("th")));
}
for (const input of document.querySelectorAll("input[data-filters]")) {
  input.addEventListener("input", () => filterBy(input));
}
