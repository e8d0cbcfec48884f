// The table of runs, their faults, and the page as a whole.

const COLOURS = ["#3d6fd1", "#e8832a", "#1f9e77", "#c94f9b", "#8d6bd1", "#b59a1c", "#35a8c9", "#7d8590"];

const lastOf = (run, ...names) => names.map((name) => run.curves[name]).find(Boolean)?.last;
const ifPresent = (value, format) => (value === undefined || value === null ? null : format(value));
const continuedAfterFault = (run) => Date.parse(run.times[1]) > Date.parse(run.fault.time);

function outcome(run) {
  if (run.fault && !continuedAfterFault(run)) return html("a", { class: "down", href: "#faults" }, "fault");
  return run.finished ? "finished" : run.times.length ? "unfinished" : null;
}

const COLUMNS = {
  State: outcome,
  Steps: (run) => formatInteger(run.step),
  Ranks: (run) => ifPresent(run.segments.at(-1)?.ranks, formatInteger),
  Reward: (run) => ifPresent(lastOf(run, "reward", "env/reward_mean"), formatNumber),
  "Eval reward": (run) => ifPresent(lastOf(run, "eval_reward"), formatNumber),
  Loss: (run) => ifPresent(lastOf(run, "loss"), formatNumber),
  "Eval loss": (run) => ifPresent(lastOf(run, "eval_loss"), formatNumber),
  Tokens: (run) => ifPresent(lastOf(run, "num_tokens"), formatNumber),
  "Tokens/s": (run) => ifPresent(lastOf(run, "tokens_per_second"), formatNumber),
  Elapsed: (run) => ifPresent(run.times[0], (first) => formatDuration((Date.parse(run.times[1]) - Date.parse(first)) / 1000)),
};

function table(runs, redraw) {
  const columns = Object.entries(COLUMNS).filter(([, cell]) => runs.some((run) => cell(run) !== null));
  const rows = runs.map((run) => {
    const change = ({ target }) => ((run.hidden = !target.checked), redraw());
    const box = runs.length > 1 && html("input", { type: "checkbox", checked: "", change });
    const cells = columns.map(([, cell]) => html("td", {}, cell(run) ?? "–"));
    return html("tr", {}, html("th", { scope: "row" }, html("label", {}, box, runName(run))), cells);
  });
  const head = html("tr", {}, ["Run, at its last entry", ...columns.map(([name]) => name)].map((name) => html("th", {}, name)));
  return html("div", { class: "card runs" }, html("table", {}, html("thead", {}, head), html("tbody", {}, rows)));
}

function faults(runs) {
  const cards = runs
    .filter((run) => run.fault)
    .map((run) => {
      const when = [run.fault.time, continuedAfterFault(run) && "the run has gone on since"].filter(Boolean).join("; ");
      const title = html("h3", {}, runName(run), html("small", {}, when));
      return html("div", { class: "card fault" }, title, html("pre", {}, run.fault.text));
    });
  return cards.length ? section("faults", "Faults", cards) : null;
}

function page(runs) {
  runs.forEach((run, n) => Object.assign(run, { number: n, colour: COLOURS[n] ?? `hsl(${n * 137.5} 55% 52%)` }));
  const settings = { smoothing: 0.2, open: false };
  const [links, sections] = [html("nav"), html("div")];

  function redraw() {
    const shown = runs.filter((run) => !run.hidden);
    const parts = [faults, evaluations, curves, badSteps, times, completions].map((part) => part(shown, settings)).filter(Boolean);
    sections.replaceChildren(...parts);
    links.replaceChildren(...parts.map((part) => html("a", { href: `#${part.id}` }, part.firstChild.textContent)));
  }

  redraw();
  const warnings = runs.flatMap((run) => run.warnings).map((warning) => html("p", { class: "warning" }, warning));
  const title = html("h1", {}, "abreast ", html("span", {}, "report"));
  return html("main", {}, html("header", {}, title, links), table(runs, redraw), warnings, sections);
}

document.body.append(page(JSON.parse(document.getElementById("runs").textContent)));
