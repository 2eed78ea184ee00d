// Marks a query's words in a passage. It only approximates the index's stemmer.

import { element } from "./dom.js";

const EXCERPT = 300;
const COMMON = new Set(
  "a an and are as at be by do does for from how i if in is it my of on or that the to was what when with".split(" "),
);
const words = new Intl.Segmenter(undefined, { granularity: "word" });

function stem(word) {
  const plain = word.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();
  return plain.replace(/(?<=.{3})(?:ies|ing|ed|es|[sey]|['’]s)$/, "").replace(/(?<=..)([a-z])\1$/, "$1");
}

export function termsOf(query) {
  const all = [...words.segment(query)].filter((each) => each.isWordLike).map((each) => each.segment);
  const telling = all.filter((word) => !COMMON.has(word.toLowerCase()));
  return new Set((telling.length ? telling : all).map(stem));
}

function hits(text, terms) {
  const found = [];
  if (!terms.size) return found;
  for (const { segment, index, isWordLike } of words.segment(text)) {
    if (isWordLike && terms.has(stem(segment))) {
      found.push({ start: index, end: index + segment.length, term: stem(segment) });
    }
  }
  return found;
}

export function highlighted(text, terms) {
  const parts = [];
  let done = 0;
  for (const { start, end } of hits(text, terms)) {
    parts.push(text.slice(done, start), element("mark", {}, text.slice(start, end)));
    done = end;
  }
  return [...parts, text.slice(done)];
}

/** The stretch of a passage that holds the most different words of the query. */
export function excerpt(passage, terms) {
  const text = passage.slice(0, 20 * EXCERPT).replace(/\s+/g, " ").trim();
  if (text.length <= EXCERPT) return text;
  const found = hits(text, terms);
  const worth = (from) =>
    new Set(found.filter((hit) => hit.start >= from && hit.end < from + EXCERPT - 30).map((hit) => hit.term)).size;
  const starts = found.map((hit) => Math.max(0, Math.min(hit.start - 50, text.length - EXCERPT)));
  const start = starts.reduce((best, each) => (worth(each) > worth(best) ? each : best), 0);
  let part = text.slice(start, start + EXCERPT);
  if (start) part = "… " + part.replace(/^\S{0,25} /, "");
  if (start + EXCERPT < text.length) part = part.replace(/ \S{0,25}$/, "") + " …";
  return part;
}
