// Copies a report's text. Where the clipboard's own interface is barred, as in a sandbox, the older command still works.
async function copyText(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    const field = document.body.appendChild(Object.assign(document.createElement("textarea"), { value: text }));
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    return isCopied;
  }
}

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("button.copy")) return;
  const SHOWN_MS = 2000;
  const isCopied = await copyText(target.parentNode.querySelector("pre").textContent);
  target.textContent = isCopied ? "Copied" : "Select it, and copy";
  if (!isCopied) target.parentNode.querySelector("details").open = true;
  setTimeout(() => (target.textContent = "Copy"), SHOWN_MS);
});
