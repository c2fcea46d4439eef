// The reading of one scan: which finding is chosen, what each key does, and what is said of saving.
import { DRAWING_TOOLS } from "./drawing.js";
import { ask, button, byId, element, readerName, revealSelected, showExam, showFindings } from "./findings.js";
import { Outbox } from "./outbox.js";
import { getJson, offerSignOut, scanAddress, session, watch } from "./requests.js";
import { nextUnread } from "./unread.js";
import { Views, itemAt, unpacked } from "./views.js";

const WINDOWS = { lung: [-600, 1500], mediastinal: [40, 400] };
const TYPES = ["solid", "part-solid", "non-solid"];
const HINTS = {
  add: "Click the nodule.",
  match: "Click the same nodule in the earlier scan.",
  ...Object.fromEntries(Object.entries(DRAWING_TOOLS).map(([mode, { hint }]) => [mode, hint])),
};
const SLAB_MM = 10;
const ZOOM_STEP = 1.25;
const REFRESH_MS = 1000;
const CLASH = 409;
const MOVED = 410;

const name = new URLSearchParams(location.search).get("scan");
const outbox = new Outbox(`${scanAddress(name)}/decisions`, { name: readerName, onSaved, onRefused, confirms, onChange: showSaving });
session.isUnsaved = () => Boolean(outbox.entries.length || draft || byId("refusals")?.children.length);
let about; // the scan as the server last described it
let views;
let answeredAt = 0; // when the last decision was answered
let draft = null; // a comment that is being typed, with the finding and the state that it began on

// A nodule that is still being added is known by the name of its request, and takes decisions like any other.
const beingAdded = (id) => outbox.entries.some(({ decision }) => decision.action === "add" && decision.request === id);
const itemWith = (id) => (beingAdded(id) ? { id, label: "being added" } : about.items.find((item) => item.id === (about.added[id] ?? id)));
const selectedItem = () => itemWith(views.current.selected);
const queued = (action, id) => outbox.entries.map((entry) => entry.decision).findLast((each) => each.action === action && each.id === id);
const typeOf = (item) => queued("type", item.id)?.text ?? item.type;
const isSigned = () => queued("fully read")?.is_read ?? (about.progress === "fully read" && !about.is_outdated);

function tell(text, isError = false) {
  Object.assign(byId("status"), { textContent: text, className: isError ? "error" : "" });
}

function showSaving() {
  const { entries, failure } = outbox;
  byId("unsaved").hidden = !failure;
  byId("unsaved-text").textContent = failure ? `Not saved: ${entries.map((entry) => entry.inWords).join("; ")}. ${failure}` : "";
  if (failure) tell("Not saved. Trying again…", true);
  else if (entries.length) tell("Saving…");
  showControls();
}

function showControls() {
  const item = selectedItem();
  byId("read").checked = isSigned();
  byId("undo").disabled = !about.can_undo && !outbox.entries.length;
  byId("redo").disabled = !about.can_redo && !outbox.entries.length;
  byId("selected").disabled = byId("drawing").disabled = !item;
  byId("matching").hidden = !about.prior;
  byId("unmatch").disabled = !about.prior?.matches[item?.id];
  byId("type").value = (item && typeOf(item)) ?? "";
  byId("calcification").value = queued("calcification", item?.id)?.text ?? item?.calcification ?? "none";
  if (!draft) byId("comment").value = queued("comment", item?.id)?.text ?? item?.comment ?? "";
}

function show() {
  showFindings(about.items, views.current.selected);
  showControls();
  if (views.earlier) views.earlier.selected = about.prior?.matches[views.current.selected];
  views.draw();
}

function select(item, goesThere = true) {
  saveDraft();
  views.current.selected = item?.id;
  if (item?.center_mm && goesThere) views.goTo(item.center_mm);
  show();
  revealSelected();
}

function selectNext(step) {
  const isLast = beingAdded(views.current.selected);
  if (isLast && step > 0) return;
  const index = (isLast ? about.items.length : about.items.indexOf(selectedItem())) + step;
  select(about.items[Math.min(Math.max(index, 0), about.items.length - 1)]);
}

async function showEarlier({ prior }) {
  views.landmarks = prior?.landmarks ?? [];
  views.showEarlier(prior && (await getJson(scanAddress(prior.id))));
  show();
}

function take(fresh) {
  if (fresh.reference !== about.reference) return location.reload();
  if (fresh.basis !== about.basis || fresh.prior?.id !== views.earlier?.id) showEarlier(fresh).catch((error) => tell(error.message, true));
  about = fresh;
  views.landmarks = about.prior?.landmarks ?? [];
  views.current.items = about.items.map(unpacked);
  views.current.selected = about.added[views.current.selected] ?? views.current.selected;
  showExam(about);
  show();
}

// `seen` and `basis` say what the reader had before them, so that the server can refuse what rests on an old state.
function decide(decision, inWords, then) {
  const { reference, events: seen, basis } = about;
  return outbox.add({ decision: { reference, seen, basis, ...decision }, inWords, then });
}

function decideOn(item, decision) {
  if (!item) return;
  const text = decision.action === "match" ? "" : decision.text;
  decide({ id: item.id, ...decision }, [`${decision.action} on finding ${item.label}`, text].filter(Boolean).join(": "));
}

function onSaved(fresh, entry) {
  const matches = about.prior?.matches ?? {};
  const { action, id, text } = entry.decision;
  const displaced = action === "match" && about.items.find((item) => item.id !== id && matches[item.id] === text);
  answeredAt = performance.now();
  take(fresh);
  tell(displaced ? `Saved. Finding ${displaced.label} is no longer matched with it.` : "Saved");
  entry.then?.();
}

// A refusal stays on the screen until the reader has dealt with it.
function onRefused(entry, error) {
  if (error.content.outline) return tell("Nothing was changed.");
  tell("Not saved.", true);
  const notice = element("p", "warning failure", `Not saved: ${entry.inWords}. ${error.message} `);
  const saveAnyway = () => {
    notice.remove();
    decide({ ...entry.decision, seen: about.events }, entry.inWords, entry.then);
  };
  if (error.status === CLASH && entry.decision.id) notice.append(button("Save mine over it", saveAnyway), " ");
  notice.append(button("Dismiss", () => notice.remove()));
  byId("refusals").append(notice);
}

async function confirms({ message, content }) {
  views.current.proposed = unpacked({ ...content.outline, verdict: "proposed" });
  views.draw();
  const isSure = await ask(`${message} Keep it?`, "Keep it", false);
  views.current.proposed = null;
  views.draw();
  return isSure;
}

function saveDraft() {
  if (!draft) return;
  const { item, seen } = draft;
  const text = byId("comment").value;
  draft = null;
  decideOn(item, { action: "comment", text, seen });
}

function judge(action) {
  decideOn(selectedItem(), { action });
  selectNext(1);
}

// Goes to the finding that it takes back, without waiting for the server, so that the next key lands there.
function recall(action) {
  saveDraft();
  const [done, undone] = about.recallable.map((ids) => [...ids]);
  const step = (decision) => {
    if (decision.action === "undo") return done.length && undone.push(done.pop());
    if (decision.action === "redo") return undone.length && done.push(undone.pop());
    undone.length = 0;
    return done.push(decision.action === "add" ? decision.request : decision.id);
  };
  outbox.entries.forEach((entry) => step(entry.decision));
  const ids = action === "undo" ? done : undone;
  if (!ids.length) return;
  const id = ids.at(-1);
  decide({ action }, `${action}ing`);
  if (itemWith(id)) select(itemWith(id));
  else if (id) views.current.selected = id; // An added nodule comes back with the answer.
}

function cycleType() {
  const item = selectedItem();
  if (item) decideOn(item, { action: "type", text: TYPES[(TYPES.indexOf(typeOf(item)) + 1) % TYPES.length] });
}

async function toggleSignOff() {
  const isRead = !isSigned();
  await outbox.emptied();
  const { undecided, events: seen, basis } = about;
  const question = undecided === 1 ? "1 finding is undecided." : `${undecided} findings are undecided.`;
  if (!isRead || !undecided || (await ask(`${question} Sign off all the same?`, "Sign off"))) {
    decide({ action: "fully read", is_read: isRead, seen, basis }, isRead ? "the sign-off" : "taking the sign-off back");
  }
  showControls();
}

function setMode(mode) {
  const isUsable = mode === "add" || (selectedItem() && (mode !== "match" || about.prior));
  views.mode = isUsable && mode !== views.mode ? mode : null;
  for (const id of Object.keys(HINTS)) byId(id).setAttribute("aria-pressed", id === views.mode);
  byId("hint").textContent = HINTS[views.mode] ?? "";
  if (DRAWING_TOOLS[views.mode] && views.slab) byId("slab").click(); // A MIP does not show the plane that is drawn in.
  views.draw();
}

function onPoint(study, point) {
  const hit = itemAt(study, point);
  if (study === views.current && views.mode === "add") {
    setMode(null);
    saveDraft();
    select(itemWith(decide({ action: "add", point }, "adding a nodule")));
  } else if (study === views.current && hit) {
    select(hit, false);
  } else if (study === views.earlier && views.mode === "match") {
    if (!hit) return tell("No finding of the earlier scan is there. Add it in that scan first.", true);
    setMode(null);
    decideOn(selectedItem(), { action: "match", text: hit.id });
  }
}

function onError(error, study) {
  if (error.status !== MOVED) return tell(error.message, true);
  if (study !== views.current) return tell(`The earlier scan cannot be shown. ${error.message}`, true);
  byId("moved").hidden = false;
  byId("why").textContent = error.message;
}

// Only once every decision is saved.
async function leaveFor(findAddress) {
  saveDraft();
  await outbox.emptied();
  if (byId("refusals").children.length) return tell("Some decisions were not saved. Deal with them first.", true);
  const address = await findAddress();
  if (address) location.assign(address);
  else tell("No other scan of the worklist is unread.");
}

const ACTIONS = {
  next: () => selectNext(1),
  previous: () => selectNext(-1),
  accept: () => judge("accept"),
  reject: () => judge("reject"),
  grow: () => decideOn(selectedItem(), { action: "grow" }),
  shrink: () => decideOn(selectedItem(), { action: "shrink" }),
  unmatch: () => decideOn(selectedItem(), { action: "match", text: "" }),
  undo: () => recall("undo"),
  redo: () => recall("redo"),
  lung: () => views.onWindow(...WINDOWS.lung),
  mediastinal: () => views.onWindow(...WINDOWS.mediastinal),
  unread: () => leaveFor(async () => nextUnread(await getJson("/api/scans"), name)?.link),
  retry: () => outbox.send(),
  point: () => decide({ action: "move", text: byId("path").value }, "the scan's path", () => location.reload()),
  ...Object.fromEntries(Object.keys(HINTS).map((mode) => [mode, () => setMode(mode)])),
};
// A key that is held down, or a double click, must not run through findings that nobody has seen.
const ONCE = [ACTIONS.accept, ACTIONS.reject, ACTIONS.unread, toggleSignOff];
const KEYS = {
  j: ACTIONS.next,
  k: ACTIONS.previous,
  a: ACTIONS.accept,
  r: ACTIONS.reject,
  u: ACTIONS.undo,
  y: ACTIONS.redo,
  n: ACTIONS.add,
  b: ACTIONS.paint,
  e: ACTIONS.erase,
  x: ACTIONS.cut,
  d: ACTIONS.outline,
  p: ACTIONS.match,
  w: ACTIONS.unread,
  "]": ACTIONS.grow,
  "[": ACTIONS.shrink,
  l: ACTIONS.lung,
  m: ACTIONS.mediastinal,
  t: cycleType,
  f: toggleSignOff,
  c: () => byId("comment").focus(),
  o: () => byId("outlines").click(),
  s: () => byId("slab").click(),
  "+": () => views.active.zoomBy(ZOOM_STEP),
  "-": () => views.active.zoomBy(1 / ZOOM_STEP),
  arrowup: () => views.active.step(1),
  arrowright: () => views.active.step(1),
  arrowdown: () => views.active.step(-1),
  arrowleft: () => views.active.step(-1),
  escape: () => (byId("question").open ? byId("question").close() : setMode(null)),
};
const KEYS_WITH_CONTROL = { z: ACTIONS.undo, y: ACTIONS.redo };

function onKey(event) {
  const key = event.key.toLowerCase();
  if (key === "enter" && event.repeat) return event.preventDefault(); // It would press the focused button again and again.
  if (document.querySelector(":modal")) return;
  if (event.target.matches("input[type=text], input[type=number]")) return ["enter", "escape"].includes(key) && event.target.blur();
  // Some keyboards type brackets with AltGr, which counts as Control and Alt together.
  const hasControl = (event.ctrlKey && !event.altKey) || event.metaKey;
  let action = hasControl ? KEYS_WITH_CONTROL[key] : KEYS[key];
  if (action === ACTIONS.undo && hasControl && event.shiftKey) action = ACTIONS.redo;
  if (!action || (event.altKey && !"[]".includes(key))) return;
  event.preventDefault();
  if (event.target.matches("select")) event.target.blur();
  if (!event.repeat || !ONCE.includes(action)) action();
}

function choose({ target }) {
  const id = target.closest("button")?.dataset.id;
  if (id) select(about.items.find((item) => item.id === id));
}

function listen() {
  const on = (id, kind, handler) => byId(id).addEventListener(kind, handler);
  for (const [id, action] of Object.entries(ACTIONS)) on(id, "click", (event) => (event.detail < 2 || !ONCE.includes(action)) && action());
  // A mouse chooses as it goes down: by the time that it is let go, a saved comment may have moved the list.
  on("findings", "pointerdown", (event) => event.pointerType === "mouse" && choose(event));
  on("findings", "click", (event) => event.pointerType !== "mouse" && choose(event));
  on("worklist", "click", (event) => {
    event.preventDefault();
    leaveFor(() => "/");
  });
  on("read", "click", (event) => event.detail < 2 && toggleSignOff());
  for (const action of ["type", "calcification"]) {
    on(action, "change", ({ target }) => {
      target.blur();
      decideOn(selectedItem(), { action, text: target.value });
    });
  }
  on("comment", "input", () => (draft ??= { item: selectedItem(), seen: about.events }));
  on("comment", "blur", saveDraft);
  on("dragging", "change", ({ target }) => (views.dragging = target.value));
  on("size", "input", ({ target }) => target.checkValidity() && (views.brushMm = target.valueAsNumber));
  on("ball", "change", ({ target }) => (views.isBall = target.checked));
  on("who", "change", ({ target }) => localStorage.setItem("reviewer", target.value));
  on("outlines", "change", ({ target }) => {
    views.showsOutlines = target.checked;
    views.draw();
  });
  on("slab", "change", ({ target }) => {
    views.slab = target.checked ? SLAB_MM : 0;
    if (views.slab && DRAWING_TOOLS[views.mode]) setMode(null);
    views.onFocus(views.current, views.current.focus);
  });
  document.addEventListener("keydown", onKey);
  addEventListener("beforeunload", saveDraft, { capture: true });
  addEventListener("beforeunload", (event) => byId("refusals").children.length && event.preventDefault());
}

// What others decide is shown as it happens; but an answer that was asked for before one's own was saved is old.
function onRefreshed(fresh, askedAt) {
  byId("offline").hidden = true;
  if (outbox.entries.length || askedAt < answeredAt) return false;
  take(fresh);
  return true;
}

function onRefreshFailed(error) {
  Object.assign(byId("offline"), { hidden: false, textContent: `This page may be out of date. ${error.message}` });
}

async function start() {
  const address = `${scanAddress(name)}?session=${outbox.session}`;
  about = await getJson(address);
  document.title = byId("name").textContent = [about.patient, about.id, about.date].filter(Boolean).join(", ");
  byId("who").value = localStorage.getItem("reviewer") || about.reviewer;
  views = new Views(about, { onPoint, onError, onDrawn: (decision) => decision && decideOn(selectedItem(), decision) });
  listen();
  ACTIONS.lung();
  take(about);
  views.onFocus(views.current, views.current.focus);
  select(about.items.find((item) => item.verdict === "undecided") ?? about.items[0]);
  watch(address, REFRESH_MS, onRefreshed, onRefreshFailed);
  await offerSignOut();
}

start().catch((error) => tell(error.message, true));
