// Decisions on their way to the disk. They go one after the other, and none is dropped without the reader's word.
import { postJson } from "./requests.js";

const RETRY_MS = 2000;
const REFUSALS = [400, 404, 409, 410, 422];
const randomName = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

// A tab keeps its session when it is reloaded. A duplicated tab finds the session taken, and makes its own.
function takeSession() {
  const session = sessionStorage.getItem("session") ?? randomName();
  const take = () => sessionStorage.removeItem("session");
  take();
  addEventListener("pageshow", take);
  addEventListener("pagehide", () => sessionStorage.setItem("session", session));
  return session;
}

export class Outbox {
  // `listener` has `name()`, `onSaved(about, entry)`, `onRefused(entry, error)`, `onChange()`, and
  // `confirms(error)`, which resolves to whether the reader wants an outline that the server doubts.
  constructor(address, listener) {
    this.address = address;
    this.listener = listener;
    this.session = takeSession();
    this.entries = [];
    this.failure = null; // why the first entry is not saved yet
    this.who = "";
    this.isSending = false;
    addEventListener("beforeunload", (event) => this.entries.length && event.preventDefault());
    addEventListener("pagehide", () => this.sendAllAtOnce());
  }

  // An entry has the `decision`, and says it `inWords`. Returns the name of its request.
  add(entry) {
    const request = randomName();
    this.entries.push({ ...entry, decision: { ...entry.decision, session: this.session, request } });
    this.listener.onChange();
    this.send();
    return request;
  }

  // Resolves once nothing is left to send.
  async emptied() {
    const LOOK_MS = 50;
    while (this.entries.length) await new Promise((resolve) => setTimeout(resolve, LOOK_MS));
  }

  sendAllAtOnce() {
    const decisions = this.entries.map(({ decision }) => ({ ...decision, who: this.who }));
    if (decisions.length) postJson(`${this.address}/several`, decisions, { keepalive: true }).catch(() => {});
  }

  async send() {
    if (this.isSending) return;
    this.isSending = true;
    while (this.entries.length && (await this.sendFirst())) this.listener.onChange();
    this.isSending = false;
    this.listener.onChange();
    if (this.entries.length) setTimeout(() => this.send(), RETRY_MS);
  }

  // False if it is to be tried again.
  async sendFirst() {
    const [entry] = this.entries;
    this.who = await this.listener.name();
    let about, refusal;
    try {
      about = await postJson(this.address, { ...entry.decision, who: this.who });
    } catch (error) {
      if (!REFUSALS.includes(error.status)) {
        this.failure = error.status ? error.message : "The server does not answer.";
        return false;
      }
      refusal = error;
    }
    this.failure = null;
    // Later decisions may rest on this one, so they wait for the answer.
    if (refusal?.content.outline && (await this.listener.confirms(refusal))) {
      entry.decision.is_sure = true;
      return true;
    }
    this.entries.shift();
    if (refusal) this.listener.onRefused(entry, refusal);
    else this.listener.onSaved(about, entry);
    return true;
  }
}
