// Draws the explorer. Both functions of the model's state draw from scratch, so nothing old can stay on screen.

const SIDES = ["clean", "perturbed"];
const [BLUE, RED] = [[33, 102, 172], [178, 24, 43]];
const SIZE = 720; // of a canvas, in its own pixels
const MARGIN = 170; // for the labels

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The root spreads out small weights, where most of the attention that matters lies.
const strength = (value, top) => Math.sqrt(Math.min(1, Math.abs(value) / top));
const note = (text) => element("div", { className: "pp-note" }, text);

function weightsOf(head) {
  const { buffer, byteOffset, byteLength } = head.patterns;
  const all = new Float32Array(buffer.slice(byteOffset, byteOffset + byteLength));
  const n = head.edited.length;
  const [clean, perturbed] = [all.subarray(0, n * n), all.subarray(n * n)];
  const panels = [clean, perturbed, perturbed.map((value, index) => value - clean[index])];
  // Most heads rest on the first token, which would wash out the rest. So the scales end at the largest other weight.
  const largest = (values) => values.reduce((top, v, index) => (index % n ? Math.max(top, Math.abs(v)) : top), 1e-6);
  const top = Math.max(largest(clean), largest(perturbed));
  return { n, panels, tops: [top, top, largest(panels[2])] };
}

function runningText(head, { n, panels, tops }) {
  const rows = head.labels.map((labels) =>
    labels.map((label, index) => element("span", { className: head.edited[index] ? "pp-edited" : "" }, label)),
  );
  const point = (query) =>
    rows.forEach((spans, side) =>
      spans.forEach((span, key) => {
        const weight = panels[side][query * n + key];
        span.style.background = `rgba(${BLUE},${0.65 * strength(weight, tops[side])})`;
        span.classList.toggle("pp-pointed", key === query);
        span.title = `position ${head.positions[side][key]}`;
      }),
    );
  rows.forEach((spans) => spans.forEach((span, index) => span.addEventListener("pointerenter", () => point(index))));
  point(n - 1);
  const lines = rows.flatMap((spans, side) => [note(SIDES[side]), element("div", { dir: head.direction }, ...spans)]);
  return element("div", { className: "pp-text" }, ...lines);
}

function paint(canvas, head, weights, panel, { x, y, span }) {
  const context = canvas.getContext("2d");
  const image = new ImageData(span, span);
  for (let index = 0; index < span * span; index++) {
    const value = weights.panels[panel][(y + Math.floor(index / span)) * weights.n + x + (index % span)];
    const [colour, share] = [panel === 2 && value > 0 ? RED : BLUE, strength(value, weights.tops[panel])];
    for (let part = 0; part < 3; part++) image.data[4 * index + part] = 255 + share * (colour[part] - 255);
    image.data[4 * index + 3] = 255;
  }
  const cells = element("canvas", { width: span, height: span });
  cells.getContext("2d").putImageData(image, 0, 0);
  const [inner, side] = [SIZE - MARGIN, Math.min(panel, 1)];
  context.clearRect(0, 0, SIZE, SIZE);
  Object.assign(context, { imageSmoothingEnabled: false, font: "20px system-ui", textAlign: "right", textBaseline: "middle" });
  context.drawImage(cells, MARGIN, 0, inner, inner);
  context.strokeRect(MARGIN, 0.5, inner - 0.5, inner);
  const label = (index, across, down) => {
    const letters = [...head.labels[side][index]];
    const text = letters.length > 11 ? `${letters.slice(0, 10).join("")}…` : letters.join("");
    context.fillStyle = head.edited[index] ? "#D55E00" : "#222";
    context.fillText(`\u2068${text}\u2069 ${head.positions[side][index]}`, across, down, MARGIN - 8);
  };
  for (let offset = 0; offset < span; offset += Math.ceil(span / 24)) {
    const middle = (inner * (offset + 0.5)) / span;
    label(y + offset, MARGIN - 6, middle);
    context.save();
    context.rotate(-Math.PI / 2);
    label(x + offset, -inner - 6, MARGIN + middle);
    context.restore();
  }
  canvas.dataset.window = [x, y, span];
}

// `zoom` is shared by the three panels, and outlives a change of head.
function patterns(head, weights, zoom, tip) {
  const canvases = [0, 1, 2].map(() => element("canvas", { width: SIZE, height: SIZE }));
  const show = (view) => canvases.forEach((canvas, panel) => paint(canvas, head, weights, panel, Object.assign(zoom, view)));
  let pressed = null;
  canvases.forEach((canvas, panel) => {
    const cellAt = (event) => {
      const scale = (SIZE / canvas.clientWidth / (SIZE - MARGIN)) * zoom.span;
      const inside = (place) => Math.max(0, Math.min(zoom.span - 1, Math.floor(place * scale)));
      return [zoom.x + inside(event.offsetX - (MARGIN * canvas.clientWidth) / SIZE), zoom.y + inside(event.offsetY)];
    };
    canvas.onpointerdown = (event) => (pressed = cellAt(event));
    canvas.onpointerup = (event) => {
      const ends = [pressed ?? cellAt(event), cellAt(event)];
      const span = 1 + Math.max(...[0, 1].map((axis) => Math.abs(ends[0][axis] - ends[1][axis])));
      const [x, y] = [0, 1].map((axis) => Math.min(ends[0][axis], ends[1][axis], weights.n - span));
      pressed = null;
      if (span > 1) show({ x, y, span });
    };
    canvas.ondblclick = () => show({ x: 0, y: 0, span: weights.n });
    canvas.onpointerleave = () => (tip.hidden = true);
    canvas.onpointermove = (event) => {
      const [[key, query], side] = [cellAt(event), Math.min(panel, 1)];
      const name = (index) => `'\u2068${head.labels[side][index]}\u2069' (${head.positions[side][index]})`;
      const frame = tip.parentElement.getBoundingClientRect();
      tip.textContent = `${name(query)} attends to ${name(key)}: ${weights.panels[panel][query * weights.n + key].toFixed(3)}`;
      tip.style.left = `${Math.max(0, Math.min(event.clientX - frame.left + 12, frame.width - 280))}px`;
      tip.style.top = `${event.clientY - frame.top + 12}px`;
      tip.hidden = false;
    };
  });
  show(zoom);
  const [top, , change] = weights.tops.map((value) => value.toPrecision(2));
  const titles = [`Clean (0 to ${top})`, `Perturbed (0 to ${top})`, `Perturbed − clean (blue −${change}, red +${change})`];
  return element("div", { className: "pp-patterns" }, ...canvases.map((one, i) => element("div", {}, note(titles[i]), one)));
}

function entropy(head) {
  const lines = head.entropy.map((values, side) => {
    const points = values.slice(1).map((value, index) => `${index + 1},${1 - value}`);
    return `<polyline points="${points.join(" ")}" stroke="${["#555", "#0072B2"][side]}" fill="none" vector-effect="non-scaling-stroke"/>`;
  });
  const box = `0 0 ${Math.max(1, head.edited.length - 1)} 1`;
  return element("div", { innerHTML: `<svg class="pp-entropy" viewBox="${box}" preserveAspectRatio="none">${lines.join("")}</svg>` });
}

function render({ model, el }) {
  const [overview, facts, below] = [element("div"), element("div"), element("div")];
  const tip = element("div", { className: "pp-tip", hidden: true });
  const top = element("div", { className: "pp-top" }, overview, facts);
  el.append(element("div", { className: "pp-explorer tex2jax_ignore mathjax_ignore" }, top, below, tip));
  let zoom = {};

  const mark = () =>
    overview.querySelectorAll("button").forEach((cell) => cell.classList.toggle("pp-chosen", cell.dataset.head === model.get("head").name));
  const drawOverview = () => {
    overview.innerHTML = model.get("overview");
    mark();
  };
  const drawHead = () => {
    const head = model.get("head");
    facts.innerHTML = head.facts ?? "";
    below.replaceChildren();
    mark();
    if (!head.patterns) return;
    const weights = weightsOf(head);
    if (zoom.pair !== head.pair) zoom = { pair: head.pair, x: 0, y: 0, span: weights.n };
    below.append(
      element("h4", {}, "Point at a token to see what it attends to"),
      runningText(head, weights),
      element("h4", {}, "Attention between aligned tokens"),
      note("A row attends to the columns. Drag to zoom, and double-click to go back. The first token may be off the scale."),
      patterns(head, weights, zoom, tip),
      element("h4", {}, "Entropy at each token, from 0 to 1: clean in grey, perturbed in blue"),
      entropy(head),
      element("h4", {}, "The two tokenizations"),
      element("div", { innerHTML: head.diff }),
    );
  };
  overview.onclick = ({ target }) => target.dataset.head && model.send(target.dataset.head.split(".").map(Number));
  model.on("change:overview", drawOverview);
  model.on("change:head", drawHead);
  drawOverview();
  drawHead();
}

export default { render };
