// The search view. Its whole state is the page's URL, but for a dropped file.

import { call, Failure } from "./api.js";
import { byId, element, errorNotice, notice } from "./dom.js";
import { hideFacets, showFacets } from "./facets.js";
import { termsOf } from "./highlight.js";
import { card, isMedia, player, titleOf } from "./matches.js";

// As base64, this fills the server's limit on a body.
const MAX_FILE_MIB = 23;
const DEFAULTS = { q: "", retrieval: "hybrid", top_k: "10", filter: "", offset: "0", like: "", in: "default" };
const IN_FORM = ["q", "retrieval", "top_k", "filter"];
const SHOWN_FIELDS = ["uri", "mimeType", "tags", "chunks"];

const form = byId("form");
const results = byId("results");
// Dropped files by number. A history entry holds that number, so Back works for them too.
const files = new Map();
let running = new AbortController();
let shown;

const current = () => ({ ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(location.search)), ...history.state });

function go(changes) {
  const typed = Object.fromEntries(IN_FORM.map((name) => [name, form[name].value]));
  const { file, example, ...state } = { ...current(), ...typed, offset: "0", ...changes };
  const set = Object.entries(state).filter(([name, value]) => name in DEFAULTS && value !== DEFAULTS[name]);
  history.pushState({ file, example }, "", set.length ? `?${new URLSearchParams(set)}` : "/");
  shown = undefined;
  dispatchEvent(new Event("popstate"));
}

const ONLY_TEXT = { like: "", in: "default", file: undefined, example: undefined };

export async function showSearch() {
  const state = current();
  if (shown === JSON.stringify(state)) return;
  shown = JSON.stringify(state);
  for (const name of IN_FORM) form[name].value = state[name];
  form.filter.ariaInvalid = "false";
  document.title = state.q ? `${state.q} · flowrt` : "flowrt";
  running.abort();
  const { signal } = (running = new AbortController());
  const file = files.get(state.file);
  showExample(state, file);
  if (!(state.q.trim() || state.like || state.filter.trim() || file)) {
    const hint = "Type a question or a few words, or drop or paste a file to find ones like it. `/` jumps to the box.";
    hideFacets();
    return display(notice("Search this index", hint));
  }
  results.ariaBusy = "true";
  try {
    await search(state, file, signal);
  } catch (error) {
    if (signal.aborted) return;
    hideFacets();
    form.filter.ariaInvalid = String(error.field === "filter");
    display(errorNotice("The search failed", error, () => go({ offset: state.offset })));
  }
}

async function search(state, file, signal) {
  const query = file ? await dataUri(file) : state.like ? { id: state.like, collection: state.in } : state.q;
  const ask = async (options) => {
    const body = withFilter({ data: [query], retrieval: state.retrieval, ...options }, state.filter);
    const reply = await call("/api/search", { body, signal });
    return { ...reply.search.docs[0], hints: reply.hints };
  };
  const [offset, size, started] = [Number(state.offset), Number(state.top_k), performance.now()];
  // A listing has no passages to show. One match more tells whether there is a next page.
  const fields = state.q.trim() ? SHOWN_FIELDS : [...SHOWN_FIELDS, "text"];
  const { matches: found, hints = [] } = await ask({ offset, top_k: size + 1, fields });
  const milliseconds = Math.round(performance.now() - started);
  const terms = termsOf(state.q);
  const cards = found.slice(0, size).map((match, n) =>
    card(match, offset + n + 1, terms, {
      similar: () => {
        const example = { title: titleOf(match), uri: match.uri, mimeType: match.mimeType };
        if (form.retrieval.value === "keyword") form.retrieval.value = "hybrid";
        go({ ...ONLY_TEXT, q: "", like: match.id, in: match.collection, example });
        focusResults();
      },
      text: async () => {
        const [again] = (await ask({ offset: offset + n, top_k: 1, fields: ["text"] })).matches;
        const same = again?.id === match.id && again.collection === match.collection;
        return same ? again.text || "The index keeps no text for it." : "The index has changed. Search again.";
      },
    }),
  );
  if (cards.length) {
    display(element("ol", {}, cards), `Results ${offset + 1}–${offset + cards.length} · ${milliseconds} ms`);
  } else {
    display(notice(offset ? "No more matches" : "No matches", emptyHint(state, hints)));
  }
  // The matches do not wait for their facets, and stay if those fail.
  const count = async (facets) => (await ask({ top_k: 1, fields: [], facets, facet_size: 8 })).facets;
  showFacets(found, () => current().filter, count, (filter) => go({ filter })).catch(() => signal.aborted || hideFacets());
  byId("pages").hidden = !offset && found.length <= size;
  byId("page").textContent = `Page ${Math.ceil(offset / size) + 1}`;
  for (const [id, to, possible] of [["previous", offset - size, offset], ["next", offset + size, found.length > size]]) {
    byId(id).disabled = !possible;
    byId(id).onclick = () => {
      go({ ...state, offset: String(Math.max(0, to)) });
      focusResults();
    };
  }
}

/** The filter goes in as it was typed, since JavaScript would round a long integer. */
function withFilter(request, filter) {
  if (!filter.trim()) return JSON.stringify(request);
  try {
    JSON.parse(filter);
  } catch {
    throw new Failure('The filter is not valid JSON. Write it as in `{"year": {"$gte": 2020}}`.', 400, "filter");
  }
  return `${JSON.stringify(request).slice(0, -1)},"filter":${filter}}`;
}

function emptyHint(state, hints) {
  if (hints.length) return hints.map(({ message }) => message).join(" ");
  if (Number(state.offset)) return "The results end before this page.";
  if (state.filter.trim()) return "Nothing that matches passes the filter. Loosen it, or clear it.";
  if (state.retrieval === "keyword") return "No document has these words. Hybrid also matches by meaning.";
  return "The index may be empty, or hold nothing of this kind. `flowrt index` adds documents.";
}

function display(content, status = "") {
  results.replaceChildren(content);
  results.ariaBusy = "false";
  byId("status").textContent = status;
  byId("pages").hidden = true;
}

function focusResults() {
  results.focus({ preventScroll: true });
  scrollTo(0, 0);
}

function showExample({ like, example }, file) {
  const name = file?.name ?? example?.title ?? like;
  const type = file?.type ?? example?.mimeType ?? "";
  const source = isMedia(type) && (file?.preview ?? `/api/media${new URL(example.uri).search}`);
  byId("example").hidden = !(file || like);
  byId("example").replaceChildren(
    source ? player(source, type, "") : "",
    element("span", {}, "Similar to ", element("b", {}, name)),
    element("button.link", { onclick: () => go(ONLY_TEXT) }, "Clear"),
  );
}

function dataUri(file) {
  return new Promise((resolve, reject) => {
    if (file.size > MAX_FILE_MIB << 20) throw new Failure(`A file may hold at most ${MAX_FILE_MIB} MiB.`, 413);
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Failure("This file cannot be read.", 400));
    reader.readAsDataURL(file);
  });
}

function searchByFile(file, event) {
  if (!file) return;
  event.preventDefault();
  const number = Date.now();
  files.set(number, Object.assign(file, { preview: URL.createObjectURL(file) }));
  // A picture has no words to match.
  if (isMedia(file.type) && form.retrieval.value === "keyword") form.retrieval.value = "hybrid";
  go({ ...ONLY_TEXT, q: "", file: number });
}

form.onsubmit = (event) => {
  event.preventDefault();
  go(form.q.value.trim() ? ONLY_TEXT : {});
};
form.onchange = ({ target }) => {
  if (target.name === "retrieval" || target.name === "top_k") form.requestSubmit();
};
byId("attach").onclick = () => byId("file").click();
byId("file").onchange = (event) => {
  searchByFile(event.target.files[0], event);
  event.target.value = "";
};
addEventListener("paste", (event) => searchByFile(event.clipboardData.files[0], event));
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  byId("drop").hidden = false;
});
addEventListener("dragleave", (event) => {
  if (!event.relatedTarget) byId("drop").hidden = true;
});
addEventListener("drop", (event) => {
  byId("drop").hidden = true;
  searchByFile(event.dataTransfer.files[0], event);
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input:not([type=radio])")) return;
  event.preventDefault();
  form.q.focus();
  form.q.select();
});
