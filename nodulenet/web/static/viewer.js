import { showFindings } from "./findings.js";
import { Grid, carried, minus } from "./geometry.js";
import { Plane } from "./plane.js";
import { getJson, postJson, scanAddress } from "./requests.js";

const byId = (id) => document.getElementById(id);
const name = new URLSearchParams(location.search).get("scan");
const WINDOWS = { lung: [-600, 1500], mediastinal: [40, 400] };
const TYPES = ["solid", "part-solid", "non-solid"];
let about, current, earlier, landmarks;
let planes = [];
let saving = Promise.resolve();

const viewer = {
  window: { level: -600, width: 1500 },
  slab: 0,
  tool: "window",
  showsOutlines: true,
  isAdding: false,
  selected: null,
  active: null,

  onFocus(study, voxel) {
    study.focus = study.grid.clamped(voxel);
    const other = study === current ? earlier : current;
    if (other) {
      const point = carried(study.grid.toWorld(study.focus), landmarks, study === current ? 1 : 0);
      other.focus = other.grid.clamped(other.grid.toVoxel(point));
    }
    byId("focus").value = inWords(current.grid.toWorld(current.focus));
    planes.forEach((plane) => plane.update());
  },

  onWindow(level, width) {
    this.window = { level, width: Math.max(width, 10) };
    byId("window").value = `level ${Math.round(level)}, width ${Math.round(this.window.width)}`;
    planes.forEach((plane) => plane.draw());
  },

  onPointer(plane, voxel) {
    byId("pointer").value = `${plane.huAt(voxel) ?? "–"} HU at ${inWords(plane.study.grid.toWorld(voxel))}`;
  },

  onClick(plane, voxel) {
    this.onFocus(plane.study, voxel);
    if (plane.study !== current) return;
    const point = current.grid.toWorld(voxel);
    const hit = current.items.find((item) => Math.hypot(...minus(item.center_mm, point)) < item.diameter_mm / 2 + 1);
    if (this.isAdding) add(point);
    else if (hit) select(hit, false);
  },

  onError(error, study) {
    if (error.status !== 410) return tell(error.message, true);
    if (study !== current) return tell(`The earlier scan cannot be shown. ${error.message}`, true);
    byId("moved").hidden = false;
    byId("why").textContent = error.message;
  },
};

const inWords = (point) => `${point.map((value) => value.toFixed(1)).join(", ")} mm LPS`;
const selectedItem = () => current.items.find((item) => item.id === viewer.selected);

function tell(text, isError = false) {
  Object.assign(byId("status"), { textContent: text, className: isError ? "error" : "" });
}

function unpacked(items) {
  for (const { mask } of items) mask.bytes = Uint8Array.from(atob(mask.bits), (letter) => letter.charCodeAt(0));
  return items;
}

function studyOf(described, role) {
  const grid = new Grid(described.grid);
  return { id: described.id, role, grid, items: unpacked(described.items), focus: grid.shape.map((side) => side / 2) };
}

function show() {
  const item = selectedItem();
  showFindings(about, viewer.selected, select);
  byId("read").checked = about.progress === "fully read";
  byId("undo").disabled = !about.last;
  byId("selected").disabled = !item;
  byId("type").value = item?.type ?? "";
  if (document.activeElement !== byId("comment")) byId("comment").value = item?.comment ?? "";
  planes.forEach((plane) => plane.draw());
}

function select(item, goesThere = true) {
  byId("comment").blur(); // which saves what was typed for the finding before
  viewer.selected = item?.id;
  if (item && goesThere) {
    viewer.onFocus(current, current.grid.toVoxel(item.center_mm));
    planes.forEach((plane) => plane.revealFocus());
  }
  show();
}

function selectNext(step) {
  const index = current.items.indexOf(selectedItem()) + step;
  select(current.items[Math.min(Math.max(index, 0), current.items.length - 1)]);
}

// Decisions go one after the other. Each is shown only once the server has it on disk.
function decide(content, then = () => {}) {
  tell("Saving…");
  const turn = (saving = saving.then(async () => {
    try {
      const decision = typeof content === "function" ? content() : content;
      about = await postJson(`${scanAddress(name)}/decisions`, { who: byId("who").value, reference: about.reference, ...decision });
      current.items = unpacked(about.items);
      if (turn === saving && !byId("status").className) tell("Saved");
      then();
    } catch (error) {
      tell(`Not saved. ${error.message}`, true);
    }
    show();
  }));
}

const decideOnSelected = (action, text = "") => viewer.selected && decide({ action, id: viewer.selected, text });

function judge(action) {
  decideOnSelected(action);
  selectNext(1);
}

function setAdding(isAdding) {
  viewer.isAdding = isAdding;
  byId("add").setAttribute("aria-pressed", isAdding);
  tell(isAdding ? "Click the nodule." : "");
}

function add(point) {
  const before = new Set(current.items.map((item) => item.id));
  setAdding(false);
  decide({ action: "add", point }, () => select(current.items.find((item) => !before.has(item.id))));
}

const ACTIONS = {
  next: () => selectNext(1),
  previous: () => selectNext(-1),
  accept: () => judge("accept"),
  reject: () => judge("reject"),
  grow: () => decideOnSelected("grow"),
  shrink: () => decideOnSelected("shrink"),
  undo: () => decide(() => ({ action: "undo", target: about.last?.number })),
  add: () => setAdding(!viewer.isAdding),
  lung: () => viewer.onWindow(...WINDOWS.lung),
  mediastinal: () => viewer.onWindow(...WINDOWS.mediastinal),
};
const KEYS = {
  j: ACTIONS.next, k: ACTIONS.previous, a: ACTIONS.accept, r: ACTIONS.reject, u: ACTIONS.undo, n: ACTIONS.add,
  "]": ACTIONS.grow, "[": ACTIONS.shrink, l: ACTIONS.lung, m: ACTIONS.mediastinal,
  t: () => decideOnSelected("type", TYPES[(TYPES.indexOf(selectedItem()?.type) + 1) % TYPES.length]),
  c: () => byId("comment").focus(),
  f: () => byId("read").click(),
  o: () => byId("outlines").click(),
  s: () => byId("slab").click(),
  "+": () => viewer.active.zoomBy(1.25),
  "-": () => viewer.active.zoomBy(0.8),
  ArrowUp: () => viewer.active.step(1),
  ArrowDown: () => viewer.active.step(-1),
  Escape: () => setAdding(false),
};

function listen() {
  for (const [id, action] of Object.entries(ACTIONS)) byId(id).addEventListener("click", action);
  const onChange = (id, handler) => byId(id).addEventListener("change", (event) => handler(event.target));
  onChange("type", ({ value }) => decideOnSelected("type", value));
  onChange("comment", ({ value }) => decideOnSelected("comment", value));
  onChange("read", ({ checked }) => decide({ action: "fully read", is_read: checked }));
  onChange("tool", ({ value }) => (viewer.tool = value));
  onChange("who", ({ value }) => localStorage.setItem("reviewer", value));
  onChange("outlines", ({ checked }) => ((viewer.showsOutlines = checked), show()));
  onChange("slab", ({ checked }) => ((viewer.slab = checked ? 10 : 0), viewer.onFocus(current, current.focus)));
  byId("point").addEventListener("click", () => decide({ action: "move", text: byId("path").value }, () => location.reload()));
  document.addEventListener("keydown", (event) => {
    if (event.target.matches("input[type=text], select")) return ["Enter", "Escape"].includes(event.key) && event.target.blur();
    if (event.ctrlKey || event.metaKey || event.altKey || !KEYS[event.key]) return;
    event.preventDefault();
    KEYS[event.key]();
  });
  // Another tab may have decided something meanwhile.
  window.addEventListener("focus", () => {
    saving = saving.then(() => getJson(scanAddress(name))).then((fresh) => {
      if (fresh.reference !== about.reference) return location.reload();
      [about, current.items] = [fresh, unpacked(fresh.items)];
      show();
    }, () => {});
  });
}

function addPlanes(study) {
  const made = [0, 1, 2].map((axis) => new Plane(study, axis, viewer));
  byId("planes").append(...made.map((plane) => plane.canvas));
  planes = [...planes, ...made];
}

async function start() {
  about = await getJson(scanAddress(name));
  document.title = byId("name").textContent = [about.id, about.date].filter(Boolean).join(", ");
  byId("who").value = localStorage.getItem("reviewer") || about.reviewer;
  const { prior } = about;
  addPlanes((current = studyOf(about, "current")));
  viewer.active = planes[0];
  listen();
  ACTIONS.lung();
  const first = current.items.find((item) => item.verdict === "undecided") ?? current.items[0];
  first ? select(first) : (viewer.onFocus(current, current.focus), show());
  if (!prior) return;
  landmarks = prior.landmarks;
  addPlanes((earlier = { ...studyOf(await getJson(scanAddress(prior.id)), "earlier"), date: prior.date }));
  byId("planes").className = "paired";
  viewer.onFocus(current, current.focus);
}

start().catch((error) => tell(error.message, true));
