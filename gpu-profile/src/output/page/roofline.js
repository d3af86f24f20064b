// The roofline plot: how fast each kernel or range ran, against how fast its intensity allows.

const PRECISIONS = ['tensor', 'f16', 'f32', 'f64'];
const MOST_POINTS = 200;

// A logarithmic axis that holds all of `values`, with some room to spare.
function logAxis(values, start, end) {
  const logs = values.map(Math.log10).filter(Number.isFinite);
  const [low, high] = [Math.floor(Math.min(...logs) - 0.15), Math.max(...logs) + 0.5];
  const stride = Math.ceil((high - low) / 9);
  const ticks = Array.from({ length: Math.floor((high - low) / stride) + 1 }, (_, at) => 10 ** (low + at * stride));
  return { ticks, least: 10 ** low, most: 10 ** high, at: (value) => start + (Math.log10(value) - low) / (high - low) * (end - start) };
}

function rooflinePlot(points, peaks, width, colors, choice) {
  const [height, left, right, top, bottom] = [380, 84, width - 14, 10, 338];
  const bandwidth = peaks.bytes_per_second > 0 ? peaks.bytes_per_second : null;
  const isUsed = (name) => name === 'f32' || points.some((point) => point.precisions.includes(name));
  const roofs = PRECISIONS.filter(isUsed).map((name) => ({ name, rate: peaks[`${name}_flops_per_second`] })).filter(({ rate }) => rate > 0);
  const ridge = (rate) => (bandwidth ? rate / bandwidth : 0);
  const x = logAxis([...points.map((point) => point.intensity), ...roofs.map(({ rate }) => ridge(rate))], left, right);
  const y = logAxis([...points, ...roofs].map(({ rate }) => rate), bottom, top);
  const plot = svg('svg', { 'viewBox': `0 0 ${width} ${height}`, 'role': 'group', 'aria-label': 'Roofline plot' });
  const add = (...parts) => fill(plot, {}, parts);

  // Where the slope of the bandwidth enters the plot.
  const foot = Math.max(x.least, ridge(y.least));
  const roofLine = (rate) => (bandwidth ? [[foot, foot * bandwidth], [ridge(rate), rate]] : [[x.least, rate]])
    .concat([[x.most, rate]]).map(([across, up]) => `${x.at(across)},${y.at(up)}`).join(' ');
  const main = roofs.find(({ name }) => name === 'f32') ?? roofs[0];
  if (main) add(svg('polygon', { class: 'under', points: `${x.at(foot)},${bottom} ${roofLine(main.rate)} ${right},${bottom}` }));
  add(
    x.ticks.flatMap((tick) => [
      svg('line', { class: 'grid', x1: x.at(tick), x2: x.at(tick), y1: top, y2: bottom }),
      svg('text', { 'x': x.at(tick), 'y': bottom + 16, 'text-anchor': 'middle' }, String(Number(tick.toPrecision(1)))),
    ]),
    y.ticks.flatMap((tick) => [
      svg('line', { class: 'grid', x1: left, x2: right, y1: y.at(tick), y2: y.at(tick) }),
      svg('text', { 'x': left - 8, 'y': y.at(tick) + 4, 'text-anchor': 'end' }, amount(tick, 'FLOP/s')),
    ]),
    svg('text', { 'x': (left + right) / 2, 'y': height - 6, 'text-anchor': 'middle' }, 'FLOPs for each byte. Larger points took longer.'));

  // The boxes that a label must keep clear of, as left, top, right and bottom.
  const taken = [];
  const isFree = ([a, b, c, d]) => a >= left && c <= width && b >= 0 && d <= bottom && !taken.some(([e, f, g, h]) => a < g && e < c && b < h && f < d);
  const label = (text, corners) => {
    const box = corners(text.length * 6.3).map(([a, b]) => [a, b - 10, a + text.length * 6.3, b + 2]).find(isFree);
    if (!box) return null;
    taken.push(box);
    return svg('text', { class: 'label', x: box[0], y: box[3] - 2 }, text);
  };
  add(roofs.map((roof) => svg('polyline', { class: roof === main ? 'roof' : 'roof other', points: roofLine(roof.rate) })));
  if (bandwidth && main) {
    const [x1, y1, x2, y2] = [x.at(foot), y.at(foot * bandwidth), x.at(ridge(main.rate)), y.at(main.rate)];
    const turn = `translate(${(x1 + x2) / 2} ${(y1 + y2) / 2}) rotate(${Math.atan2(y2 - y1, x2 - x1) * 180 / Math.PI})`;
    add(svg('text', { 'class': 'label', 'transform': turn, 'y': -7, 'text-anchor': 'middle' }, `memory ${amount(bandwidth, 'B/s')}`));
  }

  const dots = points.map((point) => ({ point, cx: x.at(point.intensity), cy: y.at(point.rate), r: 4 + 7 * Math.sqrt(point.seconds / points[0].seconds) }));
  for (const { point, cx, cy, r } of dots) {
    taken.push([cx - r, cy - r, cx + r, cy + r]);
    const lines = [
      point.name,
      `${amount(point.rate, 'FLOP/s')} and ${amount(point.rate / point.intensity, 'B/s')}, ${point.source}`,
      `${Number(point.intensity.toPrecision(3))} FLOP for each byte, over ${time(point.seconds * 1e9)}`,
    ];
    const tip = ({ target }) => showTip(target.getBoundingClientRect().right, target.getBoundingClientRect().top, lines);
    add(svg('circle', {
      cx, cy, r,
      'fill': point.range === null ? colors.kernel(point.name) : colors.range(point.range),
      'class': point.range !== null && point.range === choice.range ? 'chosen' : undefined,
      'tabindex': 0,
      'aria-label': lines.join('. '),
      'onpointerenter': tip, 'onfocus': tip, 'onpointerleave': hideTip, 'onblur': hideTip,
    }));
  }
  add(roofs.map(({ name, rate }) => label(`${name} ${amount(rate, 'FLOP/s')}`, (length) =>
    [[right - length, y.at(rate) - 4], [right - length, y.at(rate) + 13], [x.at(Math.max(ridge(rate), x.least)), y.at(rate) - 4]])));
  add(dots.slice(0, 24).map(({ point, cx, cy, r }) => {
    const characters = [...point.name];
    return label(characters.length > 24 ? `${characters.slice(0, 23).join('')}…` : point.name, (length) =>
      [[cx + r + 4, cy + 4], [cx - r - 4 - length, cy + 4], [cx - length / 2, cy + r + 13], [cx - length / 2, cy - r - 5]]);
  }));
  return plot;
}

function rooflineSection(section, rank, colors, choice) {
  const heading = html('h2', {}, 'Roofline');
  if (!rank.points.length) {
    replaceAll(section, heading, html('p', { class: 'empty' },
      'No FLOPs and bytes were recorded. Add ', html('code', {}, 'counters'), ' to GPULANE_PROFILE, or declare them.'));
    return undefined;
  }
  // One plot never holds two sources, nor the kernels of two devices.
  const sources = ['measured', 'simulated', 'declared'].filter((source) => rank.points.some((point) => point.source === source));
  const groups = rank.devices.map(({ id, peaks }, device) =>
    ({ name: rank.devices.length > 1 ? `Kernels of ${id}` : 'Kernels', device, peaks }));
  const areAlike = new Set(rank.devices.map(({ peaks }) => JSON.stringify(peaks))).size === 1;
  groups.push({ name: 'Ranges', device: null, peaks: areAlike ? rank.devices[0].peaks : {} });
  const shown = groups.filter(({ device }) => rank.points.some((point) => point.device === device));
  let [source, group] = [sources[0], shown[0]];

  const holder = html('div');
  function draw() {
    const points = rank.points.filter((point) => point.source === source && point.device === group.device)
      .sort((a, b) => b.seconds - a.seconds).slice(0, MOST_POINTS);
    holder.replaceChildren(points.length
      ? rooflinePlot(points, group.peaks, Math.max(holder.clientWidth, 320), colors, choice)
      : html('p', { class: 'empty' }, `Nothing here was ${source}.`));
  }
  replaceAll(section, html('div', { class: 'bar' }, heading,
    tabs(sources.map((name) => name[0].toUpperCase() + name.slice(1)), (at) => draw(source = sources[at])),
    tabs(shown.map(({ name }) => name), (at) => draw(group = shown[at]))), holder);
  choice.listeners.push(draw);
  return draw;
}
