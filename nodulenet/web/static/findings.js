// The list of findings. Whatever a user or a header wrote is put in as text.
export function element(name, className, ...children) {
  const made = Object.assign(document.createElement(name), { className });
  made.append(...children);
  return made;
}

function listItem(item, isSelected, onSelect) {
  const facts = [item.type, item.lung, `${item.volume_mm3} mm³`, `p ${item.probability.toFixed(2)}`].filter(Boolean);
  const button = element(
    "button",
    item.verdict,
    element("strong", "", `${item.label}. ${item.mean_diameter_mm.toFixed(1)} mm mean`),
    element("span", "verdict", item.verdict),
    element("span", "line", facts.join(" · ")),
    ...[item.change, item.category && `${item.category} (research only)`, item.comment].filter(Boolean).map((text) => element("span", "line", text)),
  );
  button.setAttribute("aria-current", isSelected);
  button.addEventListener("click", () => onSelect(item));
  return element("li", "", button);
}

export function showFindings(about, selected, onSelect) {
  const [list, messages, exam] = [document.getElementById("findings"), document.getElementById("messages"), about.assessment];
  const none = element("li", "quiet", "The model reported no nodule. That does not rule one out.");
  list.replaceChildren(...about.items.map((item) => listItem(item, item.id === selected, onSelect)));
  if (!about.items.length) list.append(none);
  list.querySelector('[aria-current="true"]')?.scrollIntoView({ block: "nearest", container: "nearest" });
  messages.replaceChildren(...about.warnings.map((text) => element("p", "warning", text)));
  if (!exam) return;
  const remarks = [exam.row + ".", ...exam.for_the_reader, `Not judged: ${exam.not_judged.join("; ")}.`, exam.notice];
  messages.append(element("details", "", element("summary", "", `${exam.name}: ${exam.category} (research only)`), remarks.join(" ")));
}
