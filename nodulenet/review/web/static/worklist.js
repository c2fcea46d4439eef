import { offerSignOut, postJson, watch } from "./requests.js";
import { nextUnread, remembered } from "./unread.js";

const REFRESH_MS = 2000;
const problem = document.getElementById("problem");
const tell = (text) => Object.assign(problem, { textContent: text, hidden: !text });
const cohort = new Cohort({ remembered, followup: "/followup", onRetry: (row) => postJson(row.retry, {}).catch((error) => tell(error.message)) });

function openNextUnread() {
  const row = nextUnread(cohort.rows);
  if (row) location.assign(row.link);
  else tell("No scan of this list is unread.");
}

function show(rows) {
  tell("");
  document.getElementById("followup").hidden = !rows.some((row) => row.change);
  cohort.show(rows);
}

document.getElementById("unread").addEventListener("click", openNextUnread);
document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input[type=search], input[type=number]");
  if (!isTyping && !event.ctrlKey && !event.metaKey && event.key.toLowerCase() === "w") openNextUnread();
});
watch("/api/scans", REFRESH_MS, show, (error) => tell(`This list may be out of date. ${error.message}`));
offerSignOut();
