// The small parts that every section is made of. Text goes in through `append`, so it stays text.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith('on')) node[name] = value;
    else if (value !== undefined) node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child != null) node.append(child);
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);
const byId = (id) => document.getElementById(id);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const themeColor = (name) => getComputedStyle(document.body).getPropertyValue(name);
const swatch = (color) => html('span', { class: 'swatch', style: `background:${color}` });

function replaceAll(node, ...children) {
  node.replaceChildren();
  return fill(node, {}, children);
}

// A row of buttons of which one is pressed. `choose` is not called for the first.
function tabs(names, choose) {
  const buttons = names.map((name, at) => html('button', {
    'aria-pressed': at === 0,
    onclick() {
      buttons.forEach((button, other) => button.setAttribute('aria-pressed', other === at));
      choose(at);
    },
  }, name));
  return html('div', { class: 'tabs' }, buttons);
}

function showTip(x, y, lines) {
  const tip = replaceAll(byId('tip'), lines.filter(Boolean).map((line) => html('div', {}, line)));
  tip.hidden = false;
  tip.style.left = '0';
  tip.style.left = `${clamp(x + 14, 0, document.documentElement.clientWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${y + 18 + tip.offsetHeight < innerHeight ? y + 18 : y - tip.offsetHeight - 10}px`;
}

function hideTip() {
  byId('tip').hidden = true;
}

function scaled(value, prefixes, unit, digits = 3) {
  let step = 0;
  for (; value >= 999.5 && step + 1 < prefixes.length; step++) value /= 1000;
  return `${Number(value.toPrecision(digits))} ${prefixes[step]}${unit}`;
}

const time = (nanoseconds, digits) => scaled(nanoseconds, ['n', 'µ', 'm', ''], 's', digits);
const amount = (value, unit) => scaled(value, ['', 'k', 'M', 'G', 'T', 'P', 'E'], unit);

// Kernels are strong and ranges pale, in either theme. Copies and collectives have colours of their own.
const KERNEL_COLORS = ['#3b78d8', '#12907a', '#8a5cd6', '#c94f8c', '#5b9127', '#1689ad', '#a3692c', '#5a63b8', '#9b4dab', '#687a8c'];
const RANGE_COLORS = ['#b5cff5', '#a9e0cf', '#d5c2f2', '#f5c3d7', '#c5e3a5', '#a8dfee', '#ead9ae', '#c3caf7', '#ebcbee', '#b9d6bf'];

// Gives each name the next colour, so that a kernel or range looks the same in every section.
function palette(choices) {
  const colors = new Map();
  return (name) => {
    if (!colors.has(name)) colors.set(name, choices[colors.size % choices.length]);
    return colors.get(name);
  };
}
