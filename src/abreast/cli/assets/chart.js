// A line chart over steps. A line is {run, evaluation, points, gaps}; a point is [step, mean, least?, greatest?].

const MARGIN = { left: 50, right: 20, top: 10, bottom: 22 };

function ticks(low, high, most, smallest = 0) {
  const rough = Math.max((high - low) / most, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => (first + n) * gap || 0);
}

function scale(values, from, to, padding) {
  let [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 1];
  const room = low === high ? Math.abs(low) / 2 || 1 : (high - low) * padding;
  [low, high] = [low - room, high + room];
  const place = (value) => from + ((to - from) * (Math.min(Math.max(value, low), high) - low)) / (high - low);
  return Object.assign(place, { low, high });
}

function smooth(points, strength) {
  const reach = Math.round((strength * points.length) / 10);
  return points.map(([step], n) => {
    const near = points.slice(Math.max(0, n - reach), n + reach + 1);
    return [step, sum(near.map((point) => point[1])) / near.length];
  });
}

function axes(x, y, width, height) {
  const digits = Math.min(6, 3 + Math.max(0, Math.floor(Math.log10(Math.abs(y.high) / (y.high - y.low)))));
  return [
    ...ticks(y.low, y.high, height / 36).flatMap((value) => [
      svg("line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: y(value), y2: y(value) }),
      svg("text", { x: MARGIN.left - 7, y: y(value) + 4, "text-anchor": "end" }, formatNumber(value, digits)),
    ]),
    ...ticks(x.low, x.high, width / 70, 1).map((step) =>
      svg("text", { x: x(step), y: height - 5, "text-anchor": "middle" }, formatNumber(step)),
    ),
  ];
}

function drawLine({ run, evaluation, points, gaps }, x, y, smoothing) {
  const through = (pairs) => pairs.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join(" ");
  const edge = (index) => points.map((point) => [point[0], point[index] ?? point[1]]);
  const shown = evaluation ? points : smooth(points, smoothing);
  const dotted = points.length < (evaluation ? 40 : 12);
  return svg(
    "g",
    { class: evaluation ? "line evaluation" : "line", style: `color: ${run.colour}` },
    svg("polygon", { class: "range", points: through([...edge(2), ...edge(3).reverse()]) }),
    svg("polyline", { class: "raw", points: through(points) }),
    svg("polyline", { class: "trend", points: through(shown) }),
    dotted && points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 2.8 })),
    !evaluation && badStepMarks(run, x, y(y.low)),
    gaps.map((step) =>
      svg("text", { class: "gap", x: x(step), y: 16 }, "×", svg("title", {}, `Not a number at step ${formatInteger(step)}`)),
    ),
  );
}

function readings(lines, step) {
  const nearest = (points) => points.reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a));
  return lines
    .filter((line) => line.points.length)
    .map(({ run, evaluation, points }) => {
      const [at, value, least, greatest] = nearest(points);
      const range = least === undefined || least === greatest ? "" : `, ${formatNumber(least)} to ${formatNumber(greatest)}`;
      const where = `${evaluation ? "evaluation, " : ""}step ${formatInteger(at)}${range}`;
      return html("div", {}, swatch(run.colour), html("b", {}, formatNumber(value)), ` ${where}`);
    });
}

function chart(title, lines, smoothing, [width, height]) {
  const points = lines.flatMap((line) => line.points);
  const steps = [...points.map((point) => point[0]), ...lines.flatMap((line) => line.gaps)];
  const x = scale(steps, MARGIN.left, width - MARGIN.right, 0);
  const y = scale(points.map((point) => point[1]), height - MARGIN.bottom, MARGIN.top, 0.08);
  const cursor = svg("line", { class: "cursor", y1: MARGIN.top, y2: height - MARGIN.bottom });
  const tip = html("div", { class: "tip" });

  function pointermove({ clientX, currentTarget }) {
    const box = currentTarget.getBoundingClientRect();
    const across = (((clientX - box.left) / box.width) * width - MARGIN.left) / (x(x.high) - MARGIN.left);
    const step = x.low + across * (x.high - x.low);
    fill(cursor, { x1: x(step), x2: x(step) }, []);
    tip.classList.toggle("left", across > 0.5);
    tip.replaceChildren(...readings(lines, step));
  }

  const drawn = lines.map((line) => drawLine(line, x, y, smoothing));
  const frame = { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${title} by step`, pointermove };
  return html(
    "figure",
    { class: "chart card", "data-metric": title },
    html("figcaption", {}, title),
    svg("svg", frame, axes(x, y, width, height), drawn, cursor),
    tip,
  );
}
