// Counts of tags' values among the matches. A click adds a value to the filter, or takes it out.

import { byId, element } from "./dom.js";

const MAX_FACETS = 5;
const MAX_LENGTH = 60;
const TIMESTAMP = /^\d{4}-\d\d-\d\d[T ]\d\d:/;

const isCountable = (value) => typeof value !== "object" && String(value).length <= MAX_LENGTH && !TIMESTAMP.test(value);

/** Titles and the like repeat now and then, but most of their values stand alone. */
const mostlyRepeat = (values) => values.reduce((sum, { count }) => sum + (count > 1 ? count : -1), 0) >= 0;

/** The tags worth counting: those with short values, and those that repeat first. */
function tagsOf(matches) {
  const seen = new Map();
  for (const [name, value] of matches.flatMap((match) => Object.entries(match.tags))) {
    const values = [value].flat().filter(isCountable);
    if (name && values.length) seen.set(name, [...(seen.get(name) ?? []), ...values]);
  }
  const variety = (name) => new Set(seen.get(name)).size / seen.get(name).length;
  // A filter takes a name that starts with $ for an operator.
  const names = [...seen.keys()].filter((name) => !name.startsWith("$") && name.length <= MAX_LENGTH);
  return names.sort((a, b) => variety(a) - variety(b)).slice(0, 2 * MAX_FACETS);
}

/** The conditions that a filter joins with "and". */
function conditionsOf(filter) {
  const parsed = filter.trim() ? JSON.parse(filter) : null;
  return Object.entries(parsed ?? {}).flatMap(([name, value]) => (name === "$and" ? value : [{ [name]: value }]));
}

export function hideFacets() {
  byId("facets").hidden = true;
}

/** `filter()` gives the latest filter, since a click may come before these counts are replaced. */
export async function showFacets(matches, filter, count, apply) {
  const tags = tagsOf(matches);
  const facets = tags.length ? await count(tags) : {};
  const conditions = () => conditionsOf(filter());
  const without = (name, value) => conditions().filter((each) => JSON.stringify(each) !== JSON.stringify({ [name]: value }));
  const isChosen = (name, value) => without(name, value).length < conditions().length;
  const choice = (name, { value, count }) => {
    const onclick = () => {
      const next = isChosen(name, value) ? without(name, value) : [...conditions(), { [name]: value }];
      apply(next.length ? JSON.stringify(next.length > 1 ? { $and: next } : next[0]) : "");
    };
    const properties = { type: "button", ariaPressed: String(isChosen(name, value)), onclick };
    return element("button", properties, String(value) || "(empty)", element("small", {}, count.toLocaleString()));
  };
  const rows = tags
    .map((name) => [name, facets[name].filter(({ value }) => !Number.isInteger(value) || Number.isSafeInteger(value))])
    .filter(([name, values]) => values.length && (mostlyRepeat(values) || values.some(({ value }) => isChosen(name, value))))
    .slice(0, MAX_FACETS)
    .map(([name, values]) =>
      element("div", { role: "group", ariaLabel: name }, element("span", {}, name), element("div", {}, values.map((each) => choice(name, each)))),
    );
  byId("facets").replaceChildren(...rows);
  byId("facets").hidden = !rows.length;
}
