import { getJson, postJson } from "./requests.js";

async function retry(row) {
  await postJson(row.retry, {});
  location.reload();
}

getJson("/api/scans").then(
  (rows) => showCohort(rows, retry),
  (error) => (document.getElementById("shown").textContent = error.message),
);
window.addEventListener("pageshow", (event) => event.persisted && location.reload());
