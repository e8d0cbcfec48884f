// What `abreast eval` found: scores with their confidence intervals, and a prompt's samples at a time.

function estimateCell(estimate, isDifference) {
  if (!estimate) return html("td", {}, "–");
  const { mean, low, high } = estimate;
  const text = `${isDifference && mean > 0 ? "+" : ""}${formatNumber(mean, 3)}`;
  const interval = low !== null && html("small", {}, ` [${formatNumber(low, 3)}, ${formatNumber(high, 3)}]`);
  return html("td", {}, isDifference && (low > 0 || high < 0) ? html("b", {}, text) : text, interval);
}

function scoreTable({ model, base_model, scores }) {
  const columns = Object.entries({ model, base: base_model, difference: "Difference" }).filter(([key]) => scores.some((score) => score[key]));
  const head = html("tr", {}, html("th", {}, "Mean [95% interval]"), columns.map(([, title]) => html("th", {}, title)));
  const row = (score) => html("tr", {}, html("th", { scope: "row" }, score.name), columns.map(([key]) => estimateCell(score[key], key === "difference")));
  return html("div", { class: "runs" }, html("table", {}, html("thead", {}, head), html("tbody", {}, scores.map(row))));
}

function evaluationCard(run, evaluation) {
  const rows = html("div");
  const last = evaluation.prompts.length - 1;
  const show = (number) => rows.replaceChildren(...batchRows(evaluation.prompts[number]));
  if (last >= 0) show(0);
  const slider = last > 0 && html("input", { type: "range", min: 0, max: last, value: 0, input: ({ target }) => show(target.valueAsNumber) });
  const title = html("h3", {}, runName(run), html("small", {}, evaluation.name), html("label", {}, slider && "prompt", slider));
  return html("div", { class: "card batch" }, title, scoreTable(evaluation), rows);
}

function evaluations(runs) {
  const cards = runs.flatMap((run) => run.evaluations.map((evaluation) => evaluationCard(run, evaluation)));
  return cards.length ? section("evaluations", "Evaluations", html("div", { class: "batches" }, cards)) : null;
}
