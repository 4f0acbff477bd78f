const getCellTexts = row => [...row.cells].map(cell => cell.textContent);

// Numeric cells sort by their data-value attribute. Rows without one stay last in both directions.
function sortByColumn(header) {
  const body = header.closest("table").tBodies[0];
  const ascending = header.getAttribute("aria-sort") !== "ascending";
  for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", ascending ? "ascending" : "descending");

  const isLabel = header.classList.contains("label");
  const getKey = row => {
    const cell = row.cells[header.cellIndex];
    return isLabel ? cell.textContent : cell.dataset.value;
  };
  const compareKeys = isLabel ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
  const rows = [...body.rows];
  const sortedRows = rows
    .filter(row => getKey(row) !== undefined)
    .sort((a, b) => (ascending ? 1 : -1) * compareKeys(getKey(a), getKey(b)));
  body.replaceChildren(...sortedRows, ...rows.filter(row => getKey(row) === undefined));
  header.closest(".scroll").scrollTop = 0;
}

function filterRows(container, query) {
  const words = query.toLowerCase().split(/\s+/);
  const rows = [...container.querySelector("tbody").rows];
  for (const row of rows) {
    const text = getCellTexts(row).join(" ").toLowerCase();
    row.hidden = !words.every(word => text.includes(word));
  }
  const output = container.querySelector("output");
  const visibleCount = rows.filter(row => !row.hidden).length;
  const prefix = visibleCount < rows.length ? `${visibleCount.toLocaleString("en")} of ` : "";
  output.value = prefix + output.defaultValue;
}

// A spreadsheet would evaluate a name such as =1+1, and would read a leading quote as quoting.
function escapeForSpreadsheet(cell) {
  const needsEscape = cell.classList.contains("label") && /^\s*[=+\-@"]/.test(cell.textContent);
  return (needsEscape ? "'" : "") + cell.textContent;
}

function formatVisibleRows(table) {
  const rows = [...table.rows].filter(row => !row.hidden);
  return rows.map(row => [...row.cells].map(escapeForSpreadsheet).join("\t") + "\n").join("");
}

// The Clipboard API is unavailable over plain HTTP and in sandboxed frames, where CI artifacts are
// often served. The text is then shown selected, for the user to copy.
async function copyText(text, button) {
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  } catch {
    const dialog = document.querySelector("dialog");
    const textarea = dialog.querySelector("textarea");
    textarea.value = text;
    dialog.showModal();
    textarea.select();
  }
}

function enableCopyButton(button, getText) {
  button.hidden = false;
  button.addEventListener("click", () => copyText(getText(), button));
}

for (const container of document.querySelectorAll(".code-block")) {
  enableCopyButton(container.querySelector("button"), () => container.querySelector("pre").textContent);
}

for (const container of document.querySelectorAll(".interactive-table")) {
  const filterInput = container.querySelector(".toolbar input");
  const applyFilter = () => filterRows(container, filterInput.value);
  filterInput.hidden = false;
  filterInput.addEventListener("input", applyFilter);
  // After Back, a browser restores the input's value without an input event.
  addEventListener("pageshow", () => setTimeout(applyFilter));
  const table = container.querySelector("table");
  enableCopyButton(container.querySelector(".toolbar button"), () => formatVisibleRows(table));
  for (const header of table.querySelectorAll("th")) {
    header.addEventListener("click", () => sortByColumn(header));
  }
}

// Phones hide scrollbars, so a table that overflows needs a hint.
for (const scroller of document.querySelectorAll(".scroll")) {
  const hint = scroller.parentNode.querySelector(".scroll-hint");
  const observer = new ResizeObserver(() => (hint.hidden = scroller.scrollWidth <= scroller.clientWidth));
  observer.observe(scroller);
  observer.observe(scroller.querySelector("table"));
}

addEventListener("beforeprint", () => {
  const collapsed = [...document.querySelectorAll("details:not([open])")];
  const setOpen = isOpen => collapsed.forEach(details => (details.open = isOpen));
  setOpen(true);
  addEventListener("afterprint", () => setOpen(false), { once: true });
});
