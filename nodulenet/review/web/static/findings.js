// The side panel. Whatever a user or a header wrote is put in as text.
export const byId = (id) => document.getElementById(id);

export function element(name, className, ...children) {
  const made = Object.assign(document.createElement(name), { className });
  made.append(...children);
  return made;
}

export function button(text, onClick) {
  const made = element("button", "", text);
  made.addEventListener("click", onClick);
  return made;
}

function linesOf(item, isSelected) {
  const risk = item.shown.find(([label]) => label === "Brock risk")?.join(" ");
  const facts = [item.type, item.lobe ?? item.lung, `${item.volume_mm3} mm³`, `p ${item.probability.toFixed(2)}`, risk];
  const lines = [
    facts.filter(Boolean).join(" · "),
    item.is_unseen && "New since the review",
    item.change,
    item.category ? `${item.category} (research only)` : item.category_row,
    item.comment,
    isSelected && item.who && `Last changed by ${item.who}`,
  ];
  return lines.filter(Boolean).map((text) => element("span", "line", text));
}

// Each finding keeps its button, and so its focus.
export function showFindings(items, selected) {
  const list = byId("findings");
  const before = new Map([...list.querySelectorAll("button")].map((each) => [each.dataset.id, each]));
  const buttons = items.map((item) => {
    const own = before.get(item.id) ?? element("li", "", element("button", "")).firstChild;
    const size = element("strong", "", `${item.label}. ${item.mean_diameter_mm.toFixed(1)} mm mean${item.plane === "axial" ? "" : `, ${item.plane}`}`);
    own.dataset.id = item.id;
    own.className = item.verdict;
    own.setAttribute("aria-current", item.id === selected);
    own.replaceChildren(size, element("span", "verdict", item.verdict), ...linesOf(item, item.id === selected));
    return own;
  });
  const isSameList = buttons.length === before.size && [...before.values()].every((each, index) => each === buttons[index]);
  if (!isSameList) list.replaceChildren(...buttons.map((each) => each.parentNode));
  byId("none").hidden = items.length > 0;
  const shown = items.find((item) => item.id === selected)?.shown ?? [];
  byId("attributes").replaceChildren(...shown.flatMap(([label, text]) => [element("dt", "", label), element("dd", "", text)]));
}

export function revealSelected() {
  byId("findings").querySelector('[aria-current="true"]')?.scrollIntoView({ block: "nearest", container: "nearest" });
}

export function showExam({ assessment, warnings, comparison, report }) {
  byId("warnings").replaceChildren(...warnings.map((text) => element("p", "warning", text)));
  byId("comparison").textContent = comparison.join(" ");
  byId("report").textContent = report;
  byId("exam").hidden = !assessment;
  if (!assessment) return;
  const incomplete = assessment.is_incomplete ? "; the scan is incomplete" : "";
  const remarks = [`Why: ${assessment.row}.`, ...assessment.for_the_reader, `Not assessed: ${assessment.not_judged.join("; ")}.`];
  byId("category").textContent = `${assessment.name}: ${assessment.category}${incomplete} (research only)`;
  byId("why-category").textContent = remarks.join(" ");
}

// Resolves to whether the reader says yes. `isModal` is false where they must be able to look around first.
export function ask(question, yes, isModal = true) {
  const dialog = byId("question");
  if (dialog.open) return Promise.resolve(false);
  byId("question-text").textContent = question;
  byId("yes").textContent = yes;
  dialog.returnValue = "";
  if (isModal) dialog.showModal();
  else dialog.show();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true }));
}

// The reader's name. It is asked for once, at the first decision.
export async function readerName() {
  const dialog = byId("naming");
  while (!byId("who").value.trim()) {
    dialog.showModal();
    await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
    byId("who").value = byId("given-name").value;
    localStorage.setItem("reviewer", byId("who").value);
  }
  return byId("who").value;
}
