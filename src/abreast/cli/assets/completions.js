// Sampled completions with their rewards, a batch at a time.

function completionRow({ completion, rewards, advantage, extra, model }) {
  const score = (name, value, kind = "") => [html("dt", {}, name), html("dd", { class: kind }, formatNumber(value, 3))];
  const scores = Object.entries(rewards).map(([name, value]) => score(name, value));
  if (advantage !== null) scores.push(score("advantage", advantage, advantage > 0 ? "up" : advantage < 0 ? "down" : ""));
  const notes = Object.entries(extra).map(([name, value]) => html("div", { class: "extra" }, html("b", {}, name), " ", value));
  const body = html("div", {}, model && html("small", {}, model), html("pre", { class: "completion-text" }, completion), notes);
  return html("div", { class: "completion" }, body, html("dl", {}, scores));
}

function batchRows({ completions }) {
  return completions.flatMap((row, n) => {
    const repeats = n > 0 && completions[n - 1].prompt === row.prompt && !row.images.length;
    const images = html("div", {}, row.images.map((src) => html("img", { src, alt: "An image of the prompt" })));
    const prompt = html("div", { class: "prompt" }, html("small", {}, `Prompt, row ${row.row}`), images, html("pre", {}, row.prompt));
    return repeats ? [completionRow(row)] : [prompt, completionRow(row)];
  });
}

function batchCard(run) {
  const [label, rows] = [html("span"), html("div")];
  const last = run.batches.length - 1;

  function show(number) {
    const batch = run.batches[(run.shownBatch = number)];
    label.replaceChildren(`${batch.evaluation ? "evaluation at " : ""}step ${formatInteger(batch.step)}`);
    rows.replaceChildren(...batchRows(batch));
  }

  show(run.shownBatch ?? last);
  const input = ({ target }) => show(target.valueAsNumber);
  const slider = last > 0 && html("input", { type: "range", min: 0, max: last, value: run.shownBatch, input });
  return html("div", { class: "card batch" }, html("h3", {}, runName(run), html("label", {}, label, slider)), rows);
}

function completions(runs) {
  const cards = runs.filter((run) => run.batches.length).map(batchCard);
  return cards.length ? section("completions", "Completions", html("div", { class: "batches" }, cards)) : null;
}
