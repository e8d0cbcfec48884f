// Every logged metric, with the runs overlaid, and each evaluation on the chart of the metric that it measures.

const HEADLINES = ["reward", "env/reward_mean", "loss", "accuracy", "rewards/accuracies", "mean_token_accuracy"];
const NEXT = /^(rewards\/.*\/mean|kl|objective\/kl|entropy|completions\/mean_length|grad_norm|tokens_per_second)$/;
const [LARGE, SMALL] = [[560, 250], [360, 170]];

function linesByMetric(runs) {
  const lines = new Map();
  for (const run of runs) {
    for (const [name, curve] of Object.entries(run.curves)) {
      const metric = name.replace(/^eval_/, "");
      const title = /runtime|per_second$/.test(name) ? name : metric;
      lines.set(title, [...(lines.get(title) ?? []), { run, evaluation: metric !== name, ...curve }]);
    }
  }
  return lines;
}

function curves(runs, settings) {
  const lines = linesByMetric(runs);
  if (!lines.size) return null;
  const first = HEADLINES.filter((name) => lines.has(name)).slice(0, 2);
  const next = [...lines.keys()].filter((name) => !first.includes(name) && (HEADLINES.includes(name) || NEXT.test(name)));
  const rest = [...lines.keys()].filter((name) => !first.includes(name) && !next.includes(name)).sort();
  const [large, small, more] = ["large", "small", "small"].map((size) => html("div", { class: `charts ${size}` }));
  const toggle = () => ((settings.open = others.open), draw());
  const others = html("details", { toggle }, html("summary", {}, `${rest.length} more figures`), more);
  others.open = settings.open;

  function draw() {
    const charts = (names, size) => names.map((name) => chart(name, lines.get(name), settings.smoothing, size));
    large.replaceChildren(...charts(first, LARGE));
    small.replaceChildren(...charts(next, SMALL));
    more.replaceChildren(...(settings.open ? charts(rest, SMALL) : []));
  }

  draw();
  const input = ({ target }) => ((settings.smoothing = target.valueAsNumber), draw());
  const slider = html("input", { type: "range", min: 0, max: 1, step: 0.05, value: settings.smoothing, input });
  const key = html("span", {}, "By step. Dashed lines are evaluations, and shading is the range behind a point.");
  const bar = html("div", { class: "bar" }, key, html("label", {}, "Smoothing", slider));
  return section("curves", "Curves", bar, large, small, rest.length > 0 && others);
}
