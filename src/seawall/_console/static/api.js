// Talks to the server, and keeps the token: in this tab, and never in a cookie or a request's URL.

import { $, show } from "./dom.js";

const KEY = "seawall.token";
const PATIENCE = 10_000;

export const isUnlocked = () => sessionStorage.getItem(KEY) !== null;
export const lock = () => sessionStorage.removeItem(KEY);

export async function ask(path, body, token = sessionStorage.getItem(KEY)) {
  const response = await fetch(`api/${path}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: { "content-type": "application/json", ...(token && { authorization: `Bearer ${token}` }) },
    signal: body ? null : AbortSignal.timeout(PATIENCE), // A replay takes as long as its call.
  });
  const data = await response.json().catch(() => ({ error: `HTTP ${response.status}` }));
  if (response.status === 401) lock();
  if (!response.ok || data.error) throw Object.assign(new Error(data.error), data);
  return data;
}

/** `seawall dashboard` prints a link with the token in its fragment, which no server is sent. */
export function takeTokenFromLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  sessionStorage.setItem(KEY, token);
  history.replaceState(null, "", location.pathname);
}

/** Run a dialog's work, and show its failure in the dialog. */
export async function attempt(dialog, work) {
  show(dialog.querySelector(".error"));
  try {
    await work();
  } catch (error) {
    show(dialog.querySelector(".error"), error.message);
  }
}

export function open(dialog, submit) {
  const form = dialog.querySelector("form");
  form.reset();
  show(dialog.querySelector(".error"));
  form.onsubmit = (event) => {
    event.preventDefault();
    if (submit) attempt(dialog, () => submit(Object.fromEntries(new FormData(form))).then(() => dialog.close()));
  };
  dialog.showModal();
}

/** Resolves to whether there is a token, after asking for one if need be. */
export async function unlocked() {
  if (isUnlocked()) return true;
  open($("token-dialog"), async ({ token }) => {
    await ask("session", null, token.trim());
    sessionStorage.setItem(KEY, token.trim());
  });
  await new Promise((resolve) => $("token-dialog").addEventListener("close", resolve, { once: true }));
  return isUnlocked();
}
