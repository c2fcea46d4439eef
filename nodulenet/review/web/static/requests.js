// Asking the server. An answer that is no success is thrown, with its status and its content.
const NOT_MODIFIED = 304;
const SIGNED_OUT = 401;

// A page that holds unsaved decisions sets `isUnsaved`, and is then covered, and not left, when its session ends.
export const session = { isUnsaved: () => false };

function showAccess(isSignedIn) {
  if (!isSignedIn && !session.isUnsaved()) {
    document.body.replaceChildren();
    return location.reload();
  }
  document.body.classList.toggle("signed-out", !isSignedIn);
}

export async function request(address, options) {
  const response = await fetch(address, options);
  showAccess(response.status !== SIGNED_OUT);
  if (response.ok || response.status === NOT_MODIFIED) return response;
  const content = await response.json().catch(() => ({}));
  const reason = Array.isArray(content.detail) ? content.detail.map((each) => each.msg).join(" ") : content.detail;
  throw Object.assign(new Error(reason ?? response.statusText), { status: response.status, content });
}

export const getJson = async (address) => (await request(address)).json();

export async function postJson(address, content, options = {}) {
  const headers = { "Content-Type": "application/json" };
  return (await request(address, { method: "POST", headers, body: JSON.stringify(content), ...options })).json();
}

export const scanAddress = (name) => `/api/scans/${encodeURIComponent(name)}`;

// Asks again and again while the page is seen. `onChange` may return false, to be told of the same content again.
export function watch(address, pauseMs, onChange, onError) {
  let known = "";
  async function look() {
    try {
      const askedAt = performance.now();
      const response = await request(address, { headers: { "If-None-Match": known } });
      const isNew = response.status !== NOT_MODIFIED;
      if (isNew && onChange(await response.json(), askedAt) !== false) known = response.headers.get("ETag");
    } catch (error) {
      known = "";
      onError(error);
    }
  }
  async function loop() {
    if (!document.hidden || !known) await look();
    else await request("/api/access").catch(() => {}); // A tab in the background must notice a sign-out too.
    setTimeout(loop, pauseMs);
  }
  loop();
}

// Shows the sign-out button, if there is anything to sign out of.
export async function offerSignOut() {
  document.getElementById("sign-out").hidden = !(await getJson("/api/access")).has_token;
}
