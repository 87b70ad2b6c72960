"use strict";
const PAGE = 15;
const collator = new Intl.Collator("en", { numeric: true });
const COMPARE = { "<": (a, b) => a < b, ">": (a, b) => a > b, "<=": (a, b) => a <= b, ">=": (a, b) => a >= b, "=": (a, b) => a === b };

// Labels only ever become text nodes.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function shown(value) {
  if (typeof value !== "number") return value ?? "";
  return value !== 0 && Math.abs(value) < 1e-3 ? value.toExponential(2) : String(value);
}

// What a filter's text asks of a value, or null if the text cannot be read.
function condition(text, isNumber) {
  if (!text) return () => true;
  if (!isNumber) {
    const wanted = text.toLowerCase();
    return (value) => (wanted[0] === "=" && value?.toLowerCase() === wanted.slice(1)) || value?.toLowerCase().includes(wanted);
  }
  const [, sign = "=", bound] = text.match(/^([<>]=?|=)?(.*)$/);
  if (!bound || Number.isNaN(Number(bound))) return null;
  return (value) => value !== null && COMPARE[sign](value, Number(bound));
}

function callTable(root, data) {
  const find = (selector) => root.querySelector(selector);
  const order = Array.from({ length: data.n_rows }, (_, row) => row);
  const columns = Object.entries(data.columns).map(([name, { values, codes, labels }]) => {
    const className = values ? "number" : "";
    const button = element("button", { title: document.getElementById(`key-${name}`).textContent }, name);
    return {
      className,
      values: values ?? codes.map((code) => labels[code] ?? null),
      heading: element("th", { className, scope: "col" }, button),
      filter: element("input", { ariaLabel: `Filter ${name}` }),
    };
  });
  let kept = [];
  let first = 0;

  function draw(from) {
    first = from;
    const rows = kept.slice(first, first + PAGE);
    const cells = (row) => columns.map(({ className, values }) => element("td", { className }, shown(values[row])));
    find("tbody").replaceChildren(...rows.map((row) => element("tr", { className: row < data.n_calls ? "" : "miss" }, ...cells(row))));
    find("output").value = rows.length ? `Rows ${first + 1} to ${first + rows.length} of ${kept.length.toLocaleString("en")}` : "No row on this page matches";
    find(".previous").disabled = first === 0;
    find(".next").disabled = first + PAGE >= kept.length;
  }

  function filter() {
    kept = order.filter((row) => row < data.n_calls || find("[type=checkbox]").checked);
    for (const column of columns) {
      const holds = condition(column.filter.value.trim(), column.className === "number");
      column.filter.setCustomValidity(holds ? "" : "Type a number, or a bound such as >0.5");
      if (holds) kept = kept.filter((row) => holds(column.values[row]));
    }
    draw(0);
  }

  function sort({ heading, values, className }) {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    const compare = className === "number" ? (a, b) => a - b : collator.compare;
    for (const column of columns) column.heading.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    order.sort((a, b) => (values[a] === null) - (values[b] === null) || sign * compare(values[a], values[b]) || a - b);
    filter();
  }

  find("thead").append(
    element("tr", {}, ...columns.map((column) => column.heading)),
    element("tr", {}, ...columns.map((column) => element("td", {}, column.filter))),
  );
  for (const column of columns) column.heading.onclick = () => sort(column);
  root.oninput = filter;
  find(".previous").onclick = () => draw(first - PAGE);
  find(".next").onclick = () => draw(first + PAGE);
  filter();
}

for (const data of document.querySelectorAll(".calls script")) callTable(data.parentElement, JSON.parse(data.textContent));
