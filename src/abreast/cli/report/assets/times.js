// Where each rank's time went. A stint is the steps made on one number of ranks: {ranks, first, last, seconds}.

const PHASES = {
  data: "#8c6d4f",
  generate: "#2a9d8f",
  reward: "#e9b949",
  survey: "#86b6e8",
  learn: "#3d6fd1",
  reduce: "#8d6bd1",
  update: "#d58cc4",
  other: "#9aa1ab",
  wait: "#e4572e",
};
const MOST_BARS = 16;

const phasesOf = (stint) => Object.keys(PHASES).filter((phase) => stint.seconds[phase]);
const rankTotal = (stint, rank) => sum(phasesOf(stint).map((phase) => stint.seconds[phase][rank]));
const waited = (stint, rank) => stint.seconds.wait?.[rank] ?? 0;
const ranksOf = (stint) => [...Array(stint.ranks).keys()];

function rankBar(stint, rank, longest) {
  const parts = phasesOf(stint).map((phase) => {
    const seconds = stint.seconds[phase][rank];
    const style = `width: ${(100 * seconds) / longest}%; background: ${PHASES[phase]}`;
    return html("i", { style, title: `${phase}: ${figure(seconds, 3)} s`, "data-phase": phase });
  });
  const total = rankTotal(stint, rank);
  const label = `${figure(total, 3)} s, ${percent(waited(stint, rank) / total)} waiting`;
  return html("div", { class: "rank" }, html("span", {}, `rank ${rank}`), html("div", {}, parts), html("span", {}, label));
}

// One column for each rank, and one shape for each phase, so that thousands of ranks draw quickly.
function rankColumns(stint, longest) {
  let tops = ranksOf(stint).map(() => 0);
  const layers = phasesOf(stint).map((phase) => {
    tops = tops.map((top, rank) => top + stint.seconds[phase][rank]);
    const outline = tops.map((top, rank) => `V${(100 - (100 * top) / longest).toFixed(2)}H${rank + 1}`).join("");
    return svg("path", { d: `M0,100${outline}V100Z`, fill: PHASES[phase] }, svg("title", {}, phase));
  });
  const frame = { class: "columns", viewBox: `0 0 ${stint.ranks} 100`, preserveAspectRatio: "none" };
  const ends = [0, stint.ranks - 1].map((rank) => html("span", {}, `rank ${rank}`));
  return [svg("svg", frame, layers.reverse()), html("div", { class: "bar" }, ends)];
}

function stintCard(run, stint) {
  const totals = ranksOf(stint).map((rank) => rankTotal(stint, rank));
  const longest = totals.reduce((a, b) => Math.max(a, b));
  const key = phasesOf(stint).map((phase) =>
    html("span", {}, swatch(PHASES[phase]), `${phase} `, html("b", {}, percent(sum(stint.seconds[phase]) / sum(totals)))),
  );
  const many = stint.ranks > MOST_BARS;
  const listed = many ? ranksOf(stint).sort((a, b) => waited(stint, a) - waited(stint, b)).slice(0, 5) : ranksOf(stint);
  const scope = `steps ${whole(stint.first)} to ${whole(stint.last)}, on ${whole(stint.ranks)} rank${stint.ranks > 1 ? "s" : ""}`;
  return html(
    "div",
    { class: "card stint" },
    html("h3", {}, runName(run), html("small", {}, scope)),
    html("div", { class: "key" }, key),
    many && [rankColumns(stint, longest), html("p", {}, "The others wait for the ranks that wait least:")],
    listed.map((rank) => rankBar(stint, rank, longest)),
  );
}

function times(runs) {
  const cards = runs.flatMap((run) => run.stints.map((stint) => stintCard(run, stint)));
  const key = html("div", { class: "bar" }, "Mean seconds a step, without evaluating and saving.");
  return cards.length ? section("times", "Where the time went", key, cards) : null;
}
