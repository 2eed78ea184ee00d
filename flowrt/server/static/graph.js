// The flow view: each flow's graph, with rates over the last few seconds.

import { call } from "./api.js";
import { byId, element, errorNotice } from "./dom.js";

const POLL_MS = 1000;
const SAMPLES = 5;
const SVG = "http://www.w3.org/2000/svg";

const view = byId("flow-view");
const number = new Intl.NumberFormat(undefined, { notation: "compact", maximumFractionDigits: 1 });
let watching = new AbortController();

export function hideGraph() {
  watching.abort();
}

export async function showGraph() {
  hideGraph();
  const { signal } = (watching = new AbortController());
  let [samples, shape, updates] = [[], "", []];
  while (!signal.aborted) {
    try {
      const latest = await call("/api/graph", { signal });
      const wiring = JSON.stringify(latest.flows.map(({ pods }) => pods.map(({ name, needs }) => [name, needs])));
      if (wiring !== shape) {
        view.replaceChildren();
        [samples, shape, updates] = [[], wiring, latest.flows.map(draw)];
      }
      samples = [...samples, latest].slice(-SAMPLES);
      updates.forEach((update, n) => update(latest.flows[n], samples[0].flows[n], latest.clock - samples[0].clock));
    } catch (error) {
      if (signal.aborted) return;
      if (shape !== error.message) view.replaceChildren(errorNotice("The flow cannot be shown", error));
      shape = error.message;
      if (error.status === 401 || error.status === 403) return;
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

/** Adds a flow to the page, and returns the function that updates its numbers. */
function draw(flow) {
  const gateway = { name: "gateway", needs: [], uses: "" };
  const depths = new Map();
  const nodes = new Map();
  const layers = [];
  for (const pod of [gateway, ...flow.pods]) {
    const depth = Math.max(-1, ...pod.needs.map((need) => depths.get(need))) + 1;
    depths.set(pod.name, depth);
    nodes.set(pod.name, node(pod));
    (layers[depth] ??= element("div.layer")).append(nodes.get(pod.name).box);
  }
  const edges = flow.pods.flatMap((pod) =>
    pod.needs.map((from) => ({ from, to: pod.name, path: document.createElementNS(SVG, "path") })),
  );
  // An edge that skips layers gets a gap in each, so that it passes no pod.
  for (const edge of edges) {
    const gaps = layers.slice(depths.get(edge.from) + 1, depths.get(edge.to));
    const vias = gaps.map((layer) => layer.appendChild(element("div.via")));
    edge.stops = [nodes.get(edge.from).box, ...vias, nodes.get(edge.to).box];
  }
  const canvas = document.createElementNS(SVG, "svg");
  canvas.append(...edges.map((edge) => edge.path));
  const graph = element("div.graph", {}, canvas, layers);
  const verdict = element("span.verdict");
  const title = element("div.title", {}, element("h2", {}, `${flow.name} flow`), element("code", {}, flow.file), verdict);
  view.append(element("section.flow", { id: `${flow.name}-flow` }, title, element("div.scroll", {}, graph)));
  new ResizeObserver(() => edges.forEach((edge) => connect(graph, edge))).observe(graph);

  return (now, before, seconds) => {
    const paces = new Map(now.pods.flatMap((pod, n) => (pod.stats ? [[pod.name, pace(pod.stats, before.pods[n].stats, seconds)]] : [])));
    const [slowest] = [...paces].filter(([, each]) => each.load).sort(([, a], [, b]) => b.load - a.load || b.queued - a.queued);
    for (const [name, each] of paces) nodes.get(name).update(each, name === slowest?.[0]);
    for (const { from, to, path } of edges) path.classList.toggle("moving", (paces.get(to) ?? paces.get(from))?.rate > 0);
    const credits = `${now.running} of ${now.prefetch} requests in flight, ${now.waiting} waiting`;
    verdict.textContent = slowest ? `${slowest[0]} sets the pace · ${credits}` : "Idle";
  };
}

function pace(now, before, seconds) {
  const perSecond = (name) => (seconds ? Math.max(0, now[name] - before[name]) / seconds : 0);
  // Busy time is counted when a call returns, so a call that outlasts the samples shows none.
  const stuck = seconds && now.running && before.running && now.busy_seconds === before.busy_seconds;
  return { ...now, rate: perSecond("done"), load: stuck ? 1 : Math.min(1, perSecond("busy_seconds") / now.workers) };
}

function node(pod) {
  const uses = element("p.uses", {}, pod.stats?.workers > 1 ? `${pod.uses} ×${pod.stats.workers}` : pod.uses);
  const box = element("article.pod", { ariaLabel: pod.name }, element("h3", {}, pod.name), uses);
  if (!pod.stats) {
    box.classList.add("plain");
    return { box };
  }
  const cells = Object.fromEntries(["rate", "queue", "errors", "busy"].map((name) => [name, element(`dd.${name}`)]));
  const [bar, badge] = [element("div"), element("span.badge")];
  const rows = Object.entries(cells).flatMap(([name, cell]) => [element("dt", {}, name), cell]);
  box.append(badge, element("dl", {}, rows), element("div.load", {}, bar));
  const update = ({ rate, queued, failed, restarts, load, ready, workers }, isBottleneck) => {
    cells.rate.textContent = `${number.format(rate)}/s`;
    cells.queue.textContent = number.format(queued);
    cells.errors.textContent = number.format(failed);
    cells.errors.title = `${failed} failed, ${restarts} restarts`;
    cells.errors.classList.toggle("bad", failed > 0);
    cells.busy.textContent = bar.style.width = `${Math.round(load * 100)}%`;
    badge.textContent = ready < workers ? "starting" : "bottleneck";
    badge.hidden = !isBottleneck && ready >= workers;
    box.classList.toggle("bottleneck", isBottleneck);
  };
  return { box, update };
}

function connect(graph, { stops, path }) {
  const down = getComputedStyle(graph).flexDirection === "column";
  const ends = stops.map(({ offsetLeft: x, offsetTop: y, offsetWidth: width, offsetHeight: height }) =>
    down ? [[x + width / 2, y], [x + width / 2, y + height]] : [[x, y + height / 2], [x + width, y + height / 2]],
  );
  const curves = ends.slice(1).map(([[x, y]], n) => {
    const [fromX, fromY] = ends[n][1];
    const [midX, midY] = [(fromX + x) / 2, (fromY + y) / 2];
    const bend = down ? `${fromX},${midY} ${x},${midY}` : `${midX},${fromY} ${midX},${y}`;
    return `${n ? "L" : "M"}${fromX},${fromY} C${bend} ${x},${y}`;
  });
  path.setAttribute("d", curves.join(" "));
}
