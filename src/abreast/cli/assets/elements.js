// Building elements and writing numbers. Children are appended as nodes or as text, and never parsed as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(2).filter((child) => child !== null && child !== undefined && child !== false));
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const swatch = (colour) => html("i", { class: "swatch", style: `background: ${colour}` });

const runName = (run) => html("span", { class: "name" }, swatch(run.colour), run.name);

const section = (id, title, ...children) => html("section", { id }, html("h2", {}, title), ...children);

const sum = (values) => values.reduce((total, value) => total + value, 0);

const formatInteger = (value) => Math.round(value).toLocaleString("en");

const formatPercent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;

function formatNumber(value, digits = 4) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return Number(value.toPrecision(digits)).toExponential();
  return value.toLocaleString("en", { maximumSignificantDigits: digits, notation: size < 1e4 ? "standard" : "compact" });
}

function formatDuration(seconds) {
  if (seconds < 100) return `${formatInteger(seconds)} s`;
  return seconds < 6000 ? `${formatInteger(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}
