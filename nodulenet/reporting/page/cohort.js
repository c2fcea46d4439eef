// A table of scans that sorts and filters. Only a page of rows is in the document, so that thousands stay quick.
function showCohort(rows, onRetry) {
  const PAGE = 200;
  const columns = [
    { key: "id", title: "Scan", style: "text" },
    { key: "patient", title: "Patient", style: "text" },
    { key: "date", title: "Date", style: "text" },
    { key: "status", title: "Status", style: "text" },
    { key: "nodules", title: "Nodules" },
    { key: "largest", title: "Largest, mm", digits: 1 },
    { key: "best", title: "Top probability", digits: 2 },
    { key: "category", title: "Category (research only)", style: "text" },
    { key: "review", title: "Review", style: "text" },
    { key: "state", title: "State", style: "text" },
    { key: "maker", title: "Maker", style: "text" },
    { key: "step", title: "Slices, mm", digits: 2 },
    { key: "warnings", title: "Warnings", style: "long" },
  ].filter(({ key }) => rows.some((row) => !isEmpty(row[key])));
  const [table, filters, more, shown] = ["cohort", "filters", "more", "shown"].map((id) => document.getElementById(id));
  const [heading, body] = [table.createTHead().insertRow(), table.createTBody()];
  const collator = new Intl.Collator(undefined, { numeric: true });
  let limit = PAGE;
  filters.innerHTML = `
    <label>Search <input type="search" name="text" placeholder="id, date, review, warning"></label>
    <label>Status <select name="status"><option value="">any</option></select></label>
    <label>Largest at least <input type="number" name="size" min="0" step="any"> mm</label>
    <label><input type="checkbox" name="warned"> With warnings</label>`;
  for (const status of new Set(rows.map((row) => row.status).filter(Boolean))) filters.elements.status.add(new Option(status));

  function isEmpty(value) {
    return value === null || value === undefined || value === "";
  }

  function sortBy(key, sign) {
    rows.sort(({ [key]: a }, { [key]: b }) => {
      if (isEmpty(a) || isEmpty(b)) return isEmpty(a) - isEmpty(b);
      return sign * (typeof a === "number" ? a - b : collator.compare(a, b));
    });
  }

  function isWanted(row) {
    const { text, status, size, warned } = filters.elements;
    const words = columns.filter(({ style }) => style).map(({ key }) => row[key] ?? "");
    return (
      words.join("\n").toLowerCase().includes(text.value.trim().toLowerCase()) &&
      (!status.value || row.status === status.value) &&
      (!size.value || (row.largest ?? -1) >= Number(size.value)) &&
      (!warned.checked || row.warnings)
    );
  }

  function draw() {
    const wanted = rows.filter(isWanted);
    body.replaceChildren();
    for (const row of wanted.slice(0, limit)) {
      const line = body.insertRow();
      line.classList.toggle("failed", row.status === "failed");
      for (const { key, style, digits } of columns) {
        const cell = Object.assign(line.insertCell(), { className: style ?? "" });
        const text = isEmpty(row[key]) ? "–" : digits ? Number(row[key]).toFixed(digits) : String(row[key]);
        const isLink = key === "id" && row.link;
        cell.append(isLink ? Object.assign(document.createElement("a"), { href: row.link, textContent: text }) : text);
        if (key !== "state" || !row.retry) continue;
        const button = Object.assign(document.createElement("button"), { type: "button", textContent: "Retry" });
        button.addEventListener("click", () => onRetry(row));
        cell.append(" ", button);
      }
    }
    more.hidden = wanted.length <= limit;
    shown.textContent = `${wanted.length} match` + (more.hidden ? "" : `; the first ${limit} are shown`);
  }

  for (const { key, title, style } of columns) {
    const cell = heading.appendChild(Object.assign(document.createElement("th"), { className: style ?? "" }));
    cell.append(Object.assign(document.createElement("button"), { type: "button", textContent: title }));
    cell.addEventListener("click", () => {
      const before = cell.getAttribute("aria-sort");
      const ascending = before ? before === "descending" : Boolean(style); // Numbers start with the largest.
      for (const other of heading.cells) other.removeAttribute("aria-sort");
      cell.setAttribute("aria-sort", ascending ? "ascending" : "descending");
      sortBy(key, ascending ? 1 : -1);
      draw();
    });
  }
  filters.addEventListener("input", () => {
    limit = PAGE;
    draw();
  });
  filters.addEventListener("submit", (event) => event.preventDefault());
  more.addEventListener("click", () => {
    limit += PAGE;
    draw();
  });
  draw();
}
