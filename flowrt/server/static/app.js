// Picks the view and the theme.

import { byId } from "./dom.js";
import { hideGraph, showGraph } from "./graph.js";
import { showSearch } from "./search.js";

const root = document.documentElement;

function route() {
  const chosen = location.hash === "#flow" ? "flow" : "search";
  for (const name of ["search", "flow"]) {
    byId(`${name}-view`).hidden = name !== chosen;
    byId(`to-${name}`).ariaCurrent = name === chosen ? "page" : null;
  }
  if (chosen === "flow") return showGraph();
  hideGraph();
  showSearch();
}

for (const link of document.querySelectorAll("header nav a")) {
  link.onclick = (event) => {
    // A plain jump would forget which file was dropped.
    event.preventDefault();
    history.pushState(history.state, "", link.hash);
    route();
  };
}

byId("theme").onclick = () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme === system ? "" : root.dataset.theme);
};

root.dataset.theme = localStorage.getItem("theme") ?? "";
addEventListener("popstate", route);
route();
