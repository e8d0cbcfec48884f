// The table of runs, their faults, and the page as a whole.

const COLOURS = ["#3d6fd1", "#e8832a", "#1f9e77", "#c94f9b", "#8d6bd1", "#b59a1c", "#35a8c9", "#7d8590"];

const lastOf = (run, ...names) => names.map((name) => run.curves[name]).find(Boolean)?.last;
const unless = (value, write) => (value === undefined || value === null ? null : write(value));
const wentOn = (run) => Date.parse(run.times[1]) > Date.parse(run.fault.time);

function outcome(run) {
  if (run.fault && !wentOn(run)) return html("a", { class: "down", href: "#faults" }, "fault");
  return run.finished ? "finished" : run.times.length ? "unfinished" : null;
}

const COLUMNS = {
  State: outcome,
  Steps: (run) => whole(run.step),
  Ranks: (run) => unless(run.stints.at(-1)?.ranks, whole),
  Reward: (run) => unless(lastOf(run, "reward", "env/reward_mean"), figure),
  "Eval reward": (run) => unless(lastOf(run, "eval_reward"), figure),
  Loss: (run) => unless(lastOf(run, "loss"), figure),
  "Eval loss": (run) => unless(lastOf(run, "eval_loss"), figure),
  Tokens: (run) => unless(lastOf(run, "num_tokens"), figure),
  "Tokens/s": (run) => unless(lastOf(run, "tokens_per_second"), figure),
  Elapsed: (run) => unless(run.times[0], (first) => duration((Date.parse(run.times[1]) - Date.parse(first)) / 1000)),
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
      const when = [run.fault.time, wentOn(run) && "the run has gone on since"].filter(Boolean).join("; ");
      const title = html("h3", {}, runName(run), html("small", {}, when));
      return html("div", { class: "card fault" }, title, html("pre", {}, run.fault.text));
    });
  return cards.length ? section("faults", "Faults", cards) : null;
}

function page(runs) {
  runs.forEach((run, n) => (run.colour = COLOURS[n] ?? `hsl(${n * 137.5} 55% 52%)`));
  const settings = { smoothing: 0.2, open: false };
  const [links, sections] = [html("nav"), html("div")];

  function redraw() {
    const shown = runs.filter((run) => !run.hidden);
    const parts = [faults(shown), curves(shown, settings), times(shown), completions(shown)].filter(Boolean);
    sections.replaceChildren(...parts);
    links.replaceChildren(...parts.map((part) => html("a", { href: `#${part.id}` }, part.firstChild.textContent)));
  }

  redraw();
  const remarks = runs.flatMap((run) => run.remarks).map((remark) => html("p", { class: "remark" }, remark));
  const title = html("h1", {}, "abreast ", html("span", {}, "report"));
  return html("main", {}, html("header", {}, title, links), table(runs, redraw), remarks, sections);
}

document.body.append(page(JSON.parse(document.getElementById("runs").textContent)));
