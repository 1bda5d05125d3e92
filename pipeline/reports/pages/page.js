for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const header = button.closest("th");
    const body = header.closest("table").tBodies[0];
    const direction = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentNode.children) other.ariaSort = null;
    header.ariaSort = direction > 0 ? "ascending" : "descending";
    const text = (row) => row.cells[header.cellIndex].textContent;
    const order = (a, b) => (isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b);
    body.append(...[...body.rows].sort((a, b) => direction * order(text(a), text(b))));
  });
}
for (const input of document.querySelectorAll("input[data-filters]")) {
  input.addEventListener("input", () => {
    for (const item of document.querySelectorAll(input.dataset.filters)) {
      item.hidden = !item.textContent.toLowerCase().includes(input.value.toLowerCase());
    }
  });
}
