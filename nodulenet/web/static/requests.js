export async function request(address, options) {
  const response = await fetch(address, options);
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(typeof detail === "string" ? detail : response.statusText), { status: response.status });
}

export const getJson = async (address) => (await request(address)).json();

export async function postJson(address, content) {
  const headers = { "Content-Type": "application/json" };
  return (await request(address, { method: "POST", headers, body: JSON.stringify(content) })).json();
}

export const scanAddress = (name) => `/api/scans/${encodeURIComponent(name)}`;
