// Sorts and filters the table of weights. The page is complete without it.
"use strict";

function enhance(table) {
  const body = table.tBodies[0];
  const rows = [...body.rows];
  const headings = [...table.tHead.rows[0].cells];
  const [filter, status, shown] = table.closest("section").querySelectorAll("input, select, output");
  const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase());
  // Numbers inside names compare as numbers: layer 2 comes before layer 10.
  const collator = new Intl.Collator("en", { numeric: true });

  function applyFilter() {
    const words = filter.value.toLowerCase().split(/\s+/);
    rows.forEach((row, index) => {
      const wanted = !status.value || row.dataset.status === status.value;
      row.hidden = !(wanted && words.every((word) => texts[index].includes(word)));
    });
    shown.value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} shown`;
  }

  function sortBy(heading) {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    const key = (row) => row.cells[heading.cellIndex].dataset.value ?? row.cells[heading.cellIndex].textContent;
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    [...rows].sort((a, b) => sign * collator.compare(key(a), key(b))).forEach((row) => body.append(row));
  }

  filter.addEventListener("input", applyFilter);
  status.addEventListener("change", applyFilter);
  headings.forEach((heading) => heading.addEventListener("click", () => sortBy(heading)));
}

document.querySelectorAll("table.weights").forEach(enhance);
