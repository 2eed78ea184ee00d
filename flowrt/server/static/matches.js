// One match, as a card of passages or as a tile that plays.

import { element } from "./dom.js";
import { excerpt, highlighted } from "./highlight.js";

const MAX_PASSAGES = 2;
const MAX_TAGS = 5;
const MAX_WHOLE_TEXT = 200_000;
const MARKDOWN_MARKS = /^(?:#+|[-*>]) |^\|[-| :]*$|^\| | \|$|\*\*|`/gm;

const cut = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
const spell = (value) => (typeof value === "string" ? value : JSON.stringify(value));
export const isMedia = (mimeType) => /^(image|video)\//.test(mimeType);

// A table's columns keep their case, and a catalogue has names where others have titles.
function titleKey(tags) {
  const keyOf = (name) => Object.keys(tags).find((key) => key.toLowerCase() === name && tags[key]);
  return keyOf("title") ?? keyOf("name");
}

export function titleOf({ id, tags = {}, uri }) {
  return cut(spell((titleKey(tags) && tags[titleKey(tags)]) || tags.caption || (uri ? id.split("/").pop() : id)), 160);
}

export function player(source, mimeType, label) {
  const still = matchMedia("(prefers-reduced-motion: reduce)").matches;
  const made = mimeType.startsWith("video/")
    ? element("video", { src: source, ariaLabel: label, muted: true, loop: true, playsInline: true, autoplay: !still, controls: still })
    : element("img", { src: source, alt: label });
  made.onerror = () => made.replaceWith(element("div.missing", {}, "No preview"));
  return made;
}

/** `actions.similar()` searches by this match, and `actions.text()` fetches all of its text. */
export function card(match, rank, terms, actions) {
  const head = element(
    "div.head",
    {},
    element("span.rank", {}, String(rank)),
    element("h2", { title: match.id, dir: "auto" }, highlighted(titleOf(match), terms)),
    element("span.score", { title: "Score" }, match.score.value?.toFixed(3)),
  );
  const similar = element("button.link", { onclick: actions.similar }, "More like this");
  return isMedia(match.mimeType) ? tile(match, head, similar) : passages(match, head, similar, terms, actions);
}

function tile(match, head, similar) {
  const { frame, time } = match.chunks[0]?.tags ?? {};
  const place = [frame > 0 && `frame ${frame}`, time > 0 && `${Number(time).toFixed(1)} s`];
  // Behind a proxy, the server may not know the address that this page came from.
  const source = `/api/media${new URL(match.uri).search}`;
  const foot = element("div.foot", {}, similar, element("span", {}, place.filter(Boolean).join(" · ")));
  return element("li.match.media", {}, player(source, match.mimeType, titleOf(match)), head, foot);
}

function passages(match, head, similar, terms, actions) {
  const best = (match.chunks.length ? match.chunks : [match]).filter((each) => each.text);
  const shown = best.slice(0, MAX_PASSAGES).map(({ text, tags }) => {
    const page = match.chunks.length && tags.page && element("span.tag", {}, `page ${tags.page}`);
    // A record's text begins with its title, which the card already shows.
    const body = text.startsWith(`${titleOf(match)}\n`) ? text.slice(text.indexOf("\n")) : text;
    const prose = match.mimeType === "text/markdown" ? body.replace(MARKDOWN_MARKS, "") : body;
    return element("p.passage", { dir: "auto" }, page, page && " ", highlighted(excerpt(prose, terms), terms));
  });
  const body = element("div.passages", {}, shown);
  const toggle = element("button.link", { ariaExpanded: "false" }, "Whole text");
  toggle.onclick = async () => {
    const opening = toggle.ariaExpanded === "false";
    toggle.ariaExpanded = String(opening);
    toggle.textContent = opening ? "Passages only" : "Whole text";
    if (!opening) return body.replaceChildren(...shown);
    const text = cut(await actions.text().catch((error) => error.message), MAX_WHOLE_TEXT);
    const whole = element("p.whole", { tabIndex: 0, dir: "auto" }, highlighted(text, terms));
    if (toggle.ariaExpanded === "true") body.replaceChildren(whole);
  };
  const foot = element("div.foot", {}, element("div.tags", {}, tagsOf(match)), toggle, similar);
  return element("li.match.text", {}, head, body, foot);
}

function tagsOf(match) {
  const { [titleKey(match.tags) ?? "title"]: title, ...own } = match.tags;
  const named = Object.entries(own).filter(([, value]) => value !== null && value.length !== 0);
  if (match.collection !== "default") named.unshift(["collection", match.collection]);
  if (titleOf(match) !== match.id) named.unshift(["id", match.id.length > 48 ? `…${match.id.slice(-47)}` : match.id]);
  return named
    .slice(0, MAX_TAGS)
    .map(([name, value]) => {
      const text = Array.isArray(value) ? value.map(spell).join(", ") : spell(value);
      return element("span.tag", {}, cut(name, 30), element("b", {}, cut(text, 48)));
    });
}
