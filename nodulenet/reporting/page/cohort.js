// A table of scans that sorts and filters. Only a page of rows is in the document, so that thousands stay quick.
class Cohort {
  static PAGE = 200;
  static COLUMNS = [
    { key: "id", title: "Scan", style: "text" },
    { key: "patient", title: "Patient", style: "text" },
    { key: "accession", title: "Accession", style: "text" },
    { key: "date", title: "Date", style: "text" },
    { key: "status", title: "Status", style: "text" },
    { key: "nodules", title: "Nodules" },
    { key: "graded", title: "Largest graded, mm", digits: 1 },
    { key: "largest", title: "Largest, mm", digits: 1 },
    { key: "best", title: "Top probability", digits: 2 },
    { key: "category", title: "Category (research only)", style: "text" },
    { key: "change", title: "Change", style: "text" },
    { key: "review", title: "Review", style: "text" },
    { key: "maker", title: "Maker", style: "text" },
    { key: "step", title: "Slices, mm", digits: 2 },
    { key: "warnings", title: "Warnings", style: "long" },
  ];
  static NO_CHOICES = { text: "", status: "", size: "", warned: false, unread: false, sort: null, sign: 1, limit: Cohort.PAGE };

  // `remembered` keeps the sort and the filters when the page is left and opened again. `followup` is that page's address.
  constructor({ onRetry, followup, remembered = Cohort.inHistory } = {}) {
    this.onRetry = onRetry;
    this.followup = followup;
    this.remembered = remembered;
    this.choices = { ...Cohort.NO_CHOICES, ...remembered.get() };
    this.rows = [];
    this.table = document.getElementById("cohort");
    this.filters = document.getElementById("filters");
    this.more = document.getElementById("more");
    this.filters.autocomplete = "off";
    this.filters.innerHTML = `
      <label>Search <input type="search" name="text" placeholder="id, patient, date, warning"></label>
      <label>Status <select name="status"></select></label>
      <label>Largest at least <input type="number" name="size" min="0" step="any"> mm</label>
      <label><input type="checkbox" name="warned"> With warnings</label>
      <label><input type="checkbox" name="unread"> Unread</label>`;
    this.filters.addEventListener("submit", (event) => event.preventDefault());
    this.filters.addEventListener("input", ({ target }) => {
      this.choose({ [target.name]: target.type === "checkbox" ? target.checked : target.value, limit: Cohort.PAGE });
    });
    this.more.addEventListener("click", () => this.choose({ limit: this.choices.limit + Cohort.PAGE }));
    for (const field of this.filters.elements) field[field.type === "checkbox" ? "checked" : "value"] = this.choices[field.name];
  }

  static inHistory = { get: () => history.state, set: (choices) => history.replaceState(choices, "") };

  static isEmpty(value) {
    return value === null || value === undefined || value === "";
  }

  // Without case and accents.
  static folded(text) {
    return text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
  }

  static isUnread(row) {
    return Boolean(row.review) && row.review !== "fully read";
  }

  // The rows that pass the filters, in the chosen order.
  static chosen(rows, choices) {
    const { text, status, size, warned, unread, sort, sign } = { ...Cohort.NO_CHOICES, ...choices };
    const searched = Cohort.COLUMNS.filter(({ style }) => style).map(({ key }) => key);
    const words = Cohort.folded(text).split(/[\s,^]+/);
    const has = (content) => words.every((word) => content.includes(word));
    const wanted = rows.filter((row) =>
      has(Cohort.folded(searched.map((key) => row[key] ?? "").join(" "))) &&
      (!status || row.status === status) &&
      (!size || (row.largest ?? -1) >= Number(size)) &&
      (!warned || row.warnings) &&
      (!unread || Cohort.isUnread(row)));
    if (!sort) return wanted;
    const collator = new Intl.Collator(undefined, { numeric: true });
    return wanted.sort(({ [sort]: a }, { [sort]: b }) => {
      if (Cohort.isEmpty(a) || Cohort.isEmpty(b)) return Cohort.isEmpty(a) - Cohort.isEmpty(b);
      return sign * (typeof a === "number" ? a - b : collator.compare(a, b));
    });
  }

  choose(changes) {
    Object.assign(this.choices, changes);
    this.remembered.set(this.choices);
    this.draw();
  }

  show(rows) {
    this.rows = rows;
    const { status, unread } = this.filters.elements;
    const statuses = new Set([...rows.map((row) => row.status), this.choices.status].filter(Boolean));
    if (status.length !== statuses.size + 1) status.replaceChildren(new Option("any", ""), ...[...statuses].map((each) => new Option(each)));
    status.value = this.choices.status;
    unread.parentNode.hidden = !rows.some((row) => row.review);
    this.draw();
  }

  draw() {
    const columns = Cohort.COLUMNS.filter(({ key }) => this.rows.some((row) => !Cohort.isEmpty(row[key])));
    const wanted = Cohort.chosen(this.rows, this.choices);
    const focused = document.activeElement?.dataset.sorts;
    this.table.replaceChildren();
    this.table.createTHead().insertRow().append(...columns.map((column) => this.heading(column)));
    const body = this.table.createTBody();
    for (const row of wanted.slice(0, this.choices.limit)) {
      const line = body.insertRow();
      line.classList.toggle("failed", ["failed", "refused"].includes(row.status));
      line.append(...columns.map((column) => this.cell(row, column)));
    }
    if (focused) this.table.querySelector(`[data-sorts="${focused}"]`)?.focus();
    this.more.hidden = wanted.length <= this.choices.limit;
    const limited = this.more.hidden ? "" : `; the first ${this.choices.limit} are shown`;
    document.getElementById("shown").textContent = `${wanted.length} match${limited}`;
  }

  heading({ key, title, style }) {
    const cell = Object.assign(document.createElement("th"), { className: style ?? "" });
    const button = cell.appendChild(Object.assign(document.createElement("button"), { type: "button", textContent: title }));
    const isSorted = this.choices.sort === key;
    const firstSign = style ? 1 : -1; // Numbers start with the largest.
    button.dataset.sorts = key;
    if (isSorted) cell.setAttribute("aria-sort", this.choices.sign > 0 ? "ascending" : "descending");
    cell.addEventListener("click", () => this.choose({ sort: key, sign: isSorted ? -this.choices.sign : firstSign }));
    return cell;
  }

  cell(row, { key, style, digits }) {
    const cell = Object.assign(document.createElement("td"), { className: style ?? "" });
    cell.dataset.column = key;
    let text = String(row[key]);
    if (Cohort.isEmpty(row[key])) text = "–";
    else if (digits) text = Number(row[key]).toFixed(digits);
    const href = { id: row.link, change: row.change && this.followup && `${this.followup}#scan-${row.reference}` }[key];
    cell.append(href ? Object.assign(document.createElement("a"), { href, textContent: text }) : text);
    if (key === "status" && row.retry) {
      const button = Object.assign(document.createElement("button"), { type: "button", textContent: "Retry" });
      button.addEventListener("click", () => this.onRetry(row));
      cell.append(" ", button);
    }
    return cell;
  }
}
