// The review queue and the audit trail.

import { ask, attempt, isUnlocked, open, unlocked } from "./api.js";
import { $, button, count, h, show, span, table, toast } from "./dom.js";

const PAYLOADS = ["input", "output"];
const when = (date) => new Date(date).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });
let before = "";
let shown = null;

export const turnTo = (cursor) => (before = cursor);

/** `waiting` is null when there is no store. */
export async function refreshQueue(waiting) {
  if (!waiting) before = "";
  const page = waiting ? await ask(before ? `review?before=${before}` : "review") : { records: [] };
  const rows = page.records.map((record) => [
    record.kind,
    record.dependency ?? "–",
    record.tenant ?? "–",
    record.about,
    when(record.created),
    button("Open", "record", record.id),
  ]);
  const nothing = waiting === null ? "The queue is kept in the store, and none is in reach." : "Nothing waits for a person.";
  show(
    $("review"),
    h(
      "div.title",
      h("h2", "Review queue"),
      waiting > 0 && h("span.badge.accent", count(waiting, "open record")),
      before && button("Newest", "page"),
      page.next && button("Older", "page", page.next),
    ),
    rows.length ? table(["Kind", "~Dependency", "~Tenant", "~About", "Since", "#Details"], rows) : h("p.soft", nothing),
  );
}

export async function refreshAudit() {
  const entries = isUnlocked() ? (await ask("audit")).audit.slice(0, 10) : [];
  const rows = entries.map((entry) => {
    const changes = Object.entries(entry.set ?? {}).map(([key, value]) => `${key} = ${value}`);
    const detail = [...changes, entry.seconds && `for ${span(entry.seconds)}`, entry.reason];
    return [when(entry.at * 1000), entry.by, entry.action, entry.name ?? entry.record, detail.filter(Boolean).join(", ")];
  });
  $("audit").hidden = !rows.length;
  show($("audit"), h("h2", "Audit trail"), table(["When", "~By", "Action", "~On", "~Detail"], rows));
}

function field([key, value]) {
  if (value === null || value === "" || ["id", "kind", "resolved"].includes(key)) return null;
  const block = (data) => h("pre", { tabindex: 0 }, typeof data === "string" ? data : JSON.stringify(data, null, 2));
  let body = typeof value === "object" ? block(value) : String(value);
  if (PAYLOADS.includes(key)) body = [block(value.data), !value.complete && "Not all of it could be kept."];
  if (key === "failures") body = value.map((f) => h("div", [f.at, f.peer, f.status, f.reason].filter(Boolean).join(" · ")));
  return [h("dt", key.replaceAll("_", " ")), h("dd", body)];
}

export async function openRecord(id) {
  if (!(await unlocked())) return;
  shown = await ask(`review/${encodeURIComponent(id)}`);
  const dialog = $("record-dialog");
  show($("record-title"), `Record ${shown.id} (${shown.kind})`);
  show($("record"), h("dl", Object.entries(shown).map(field)));
  $("score").hidden = shown.kind !== "sample";
  dialog.querySelector("[value=release]").hidden = shown.kind !== "held";
  dialog.querySelector("[value=replay]").hidden = shown.kind === "sample";
  open(dialog);
}

export async function act(pressed) {
  const [dialog, action, { note, score }] = [$("record-dialog"), pressed.value, pressed.form.elements];
  if (action === "drop" && !confirm("Erase this record's payloads for good?")) return;
  const order = { action, note: note.value || null, score: score.value === "" ? null : Number(score.value) };
  const send = (confirmed) => ask(`review/${encodeURIComponent(shown.id)}`, { ...order, confirmed });
  pressed.disabled = true;
  await attempt(dialog, async () => {
    const record = await send(false).catch((error) => {
      if (error.confirm && confirm(`${error.message} Run it again?`)) return send(true);
      throw error;
    });
    dialog.close();
    const replayed = action === "replay" && record.replay ? `The replay ended as ${record.replay.status}. ` : "";
    toast(`${replayed}Record ${record.id} is ${record.state}.`);
  });
  pressed.disabled = false;
}
