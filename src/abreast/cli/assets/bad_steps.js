// Spikes and gradients that were not finite, with their rows of highest loss. The charts link here.

const badStepId = (run, bad) => `bad-step-${run.number}-${bad.step}`;

function badStepMarks(run, x, y) {
  return run.bad_steps.map((bad) =>
    svg(
      "a",
      { href: `#${badStepId(run, bad)}` },
      svg("text", { class: "gap", x: x(bad.step), y }, "▲", svg("title", {}, `Step ${formatInteger(bad.step)}: ${bad.cause}`)),
    ),
  );
}

function badSteps(runs) {
  const cards = runs.flatMap((run) =>
    run.bad_steps.map((bad) => {
      const title = html("h3", {}, runName(run), html("small", {}, `Step ${formatInteger(bad.step)} has ${bad.cause}`));
      const rows = bad.rows.map((row) => [
        html("p", {}, html("b", {}, row.place), `, ${row.loss === null ? "not finite" : `${formatNumber(row.loss)} a token`}`),
        html("pre", {}, row.text),
      ]);
      return html("div", { class: "card fault", id: badStepId(run, bad) }, title, rows);
    }),
  );
  return cards.length ? section("bad-steps", "Bad steps", cards) : null;
}
