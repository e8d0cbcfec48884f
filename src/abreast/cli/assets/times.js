// Where each rank's time went. A segment is the steps made on one number of ranks: {ranks, first, last, seconds}.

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

const phasesOf = (segment) => Object.keys(PHASES).filter((phase) => segment.seconds[phase]);
const rankTotal = (segment, rank) => sum(phasesOf(segment).map((phase) => segment.seconds[phase][rank]));
const waited = (segment, rank) => segment.seconds.wait?.[rank] ?? 0;
const ranksOf = (segment) => [...Array(segment.ranks).keys()];

function rankBar(segment, rank, longest) {
  const parts = phasesOf(segment).map((phase) => {
    const seconds = segment.seconds[phase][rank];
    const style = `width: ${(100 * seconds) / longest}%; background: ${PHASES[phase]}`;
    return html("i", { style, title: `${phase}: ${formatNumber(seconds, 3)} s`, "data-phase": phase });
  });
  const total = rankTotal(segment, rank);
  const label = `${formatNumber(total, 3)} s, ${formatPercent(waited(segment, rank) / total)} waiting`;
  return html("div", { class: "rank" }, html("span", {}, `rank ${rank}`), html("div", {}, parts), html("span", {}, label));
}

// One column for each rank, and one shape for each phase, so that thousands of ranks draw quickly.
function rankColumns(segment, longest) {
  let tops = ranksOf(segment).map(() => 0);
  const layers = phasesOf(segment).map((phase) => {
    tops = tops.map((top, rank) => top + segment.seconds[phase][rank]);
    const outline = tops.map((top, rank) => `V${(100 - (100 * top) / longest).toFixed(2)}H${rank + 1}`).join("");
    return svg("path", { d: `M0,100${outline}V100Z`, fill: PHASES[phase] }, svg("title", {}, phase));
  });
  const frame = { class: "columns", viewBox: `0 0 ${segment.ranks} 100`, preserveAspectRatio: "none" };
  const ends = [0, segment.ranks - 1].map((rank) => html("span", {}, `rank ${rank}`));
  return [svg("svg", frame, layers.reverse()), html("div", { class: "bar" }, ends)];
}

function segmentCard(run, segment) {
  const totals = ranksOf(segment).map((rank) => rankTotal(segment, rank));
  const longest = totals.reduce((a, b) => Math.max(a, b));
  const key = phasesOf(segment).map((phase) =>
    html("span", {}, swatch(PHASES[phase]), `${phase} `, html("b", {}, formatPercent(sum(segment.seconds[phase]) / sum(totals)))),
  );
  const many = segment.ranks > MOST_BARS;
  const listed = many ? ranksOf(segment).sort((a, b) => waited(segment, a) - waited(segment, b)).slice(0, 5) : ranksOf(segment);
  const scope = `steps ${formatInteger(segment.first)} to ${formatInteger(segment.last)}, on ${formatInteger(segment.ranks)} rank${segment.ranks > 1 ? "s" : ""}`;
  return html(
    "div",
    { class: "card segment" },
    html("h3", {}, runName(run), html("small", {}, scope)),
    html("div", { class: "key" }, key),
    many && [rankColumns(segment, longest), html("p", {}, "The others wait for the ranks that wait least:")],
    listed.map((rank) => rankBar(segment, rank, longest)),
  );
}

function times(runs) {
  const cards = runs.flatMap((run) => run.segments.map((segment) => segmentCard(run, segment)));
  const key = html("div", { class: "bar" }, "Mean seconds a step, without evaluating and saving.");
  return cards.length ? section("times", "Where the time went", key, cards) : null;
}
