// The timeline: a track for each thread and stream, and an arrow for each wait.

const KIND_COLORS = {
  upload: '#f6c453', download: '#f59e6b', copy: '#e0b98a', fill: '#c9c2b4', collective: '#f08a8a', blocked: '#d3d7df', other: '#b5bdcc',
};
const [ROW_HEIGHT, AXIS_HEIGHT, TRACK_GAP, OVERVIEW_HEIGHT] = [20, 22, 8, 26];
// A canvas has a greatest height, so tracks and rows past these share the last.
const [ROWS_OF_TRACK, ROWS_IN_ALL] = [24, 300];
const ARROWS_AT_ONCE = 400;
const LEVELS_OF_BANDS = 6;

// A band for each run of a stream's operations that one range queued, at each level of the tree.
// The host is far ahead of the device, or replays a graph, so its own slices do not show that.
function bandsOver(operations, ranges, colors) {
  const paths = [];
  for (const [index, [, parent]] of ranges.entries()) {
    paths.push(parent === null ? [] : [...paths[parent], index].slice(0, LEVELS_OF_BANDS));
  }
  const bands = [];
  let open = [];
  for (const { start, end, range: owner } of operations) {
    open = paths[owner].map((range, depth) => {
      if (open[depth]?.range === range) return Object.assign(open[depth], { end: Math.max(open[depth].end, end) });
      bands.push({ start, end, range, depth, name: ranges[range][0], color: colors.range(range), kind: 'queued work', bytes: null, value: null });
      return bands.at(-1);
    });
  }
  return bands;
}

// Gives each slice its `y`, and returns the tracks that have any, threads first.
function layOut(rank, slices, colors) {
  const all = rank.timeline.tracks.map(([name, device]) => ({ name, device, slices: [], depth: 0, lanes: 0 }));
  for (const slice of slices) {
    const track = all[slice.track];
    track.slices.push(slice);
    track.depth = Math.max(track.depth, slice.depth);
    track.lanes = Math.max(track.lanes, slice.lane);
  }
  const used = all.filter((track) => track.slices.length).sort((a, b) => (a.device ?? -1) - (b.device ?? -1));
  const tracks = [];
  let [y, rowsLeft] = [AXIS_HEIGHT, ROWS_IN_ALL];
  for (const track of used) {
    const bands = track.device === null ? [] : bandsOver(track.slices, rank.ranges, colors);
    const levels = bands.reduce((most, { depth }) => Math.max(most, depth + 1), 0);
    const rows = Math.min(levels + track.depth + track.lanes + 1, ROWS_OF_TRACK);
    if ((rowsLeft -= rows) < 0) break;
    Object.assign(track, { y, bands, height: rows * ROW_HEIGHT + TRACK_GAP });
    for (const band of bands) band.y = y + TRACK_GAP / 2 + band.depth * ROW_HEIGHT;
    for (const slice of track.slices) {
      const row = Math.min(levels + (slice.lane ? track.depth + slice.lane : slice.depth), rows - 1);
      slice.y = y + TRACK_GAP / 2 + row * ROW_HEIGHT;
    }
    y += track.height;
    tracks.push(track);
  }
  return { tracks, height: y, leftOut: used.length - tracks.length };
}

function sizedContext(canvas, height) {
  canvas.style.height = `${height}px`;
  const scale = Math.min(devicePixelRatio, 2);
  [canvas.width, canvas.height] = [canvas.clientWidth * scale, height * scale];
  const context = canvas.getContext('2d');
  context.scale(scale, scale);
  context.font = `11px ${getComputedStyle(canvas).fontFamily}`;
  context.textBaseline = 'middle';
  return context;
}

function fitText(context, text, room) {
  const width = context.measureText(text).width;
  if (width <= room) return text;
  const characters = [...text];
  const count = Math.floor(characters.length * room / width) - 2;
  return count > 1 ? `${characters.slice(0, count).join('')}…` : '';
}

function inkOn(color) {
  const [red, green, blue] = [1, 3, 5].map((at) => parseInt(color.slice(at, at + 2), 16));
  return 0.3 * red + 0.59 * green + 0.11 * blue > 130 ? '#161b26' : '#ffffff';
}

function timelineSection(section, rank, colors, choice) {
  const heading = html('h2', {}, 'Timeline');
  const slices = rank.timeline.slices.map(([track, lane, depth, start, duration, nameIndex, kind, range, bytes, value]) => {
    const name = rank.timeline.names[nameIndex];
    const color = kind === 'kernel' ? colors.kernel(name) : KIND_COLORS[kind] ?? colors.range(range);
    return { track, lane, depth, start, end: start + duration, name, kind, range, bytes, value, color };
  });
  if (!slices.length) {
    replaceAll(section, heading, html('p', { class: 'empty' }, 'This profile has no timeline.'));
    return undefined;
  }

  const { tracks, height, leftOut } = layOut(rank, slices, colors);
  const drawn = tracks.flatMap((track) => [...track.bands, ...track.slices]);
  const waits = rank.timeline.waits.map(([from, to, inferred]) => ({ from: slices[from], to: slices[to], inferred }))
    .filter(({ from, to }) => from.y && to.y);
  const extent = (some) => some.reduce(([first, last], { start, end }) => [Math.min(first, start), Math.max(last, end)], [Infinity, 0]);
  const [first, lastEnd] = extent(slices);
  const last = Math.max(lastEnd, first + 1000);
  let [from, to] = [first, last];

  const overview = html('canvas', { 'class': 'overview', 'aria-hidden': true });
  const canvas = html('canvas', { 'tabindex': 0, 'role': 'img', 'aria-label': 'Timeline. Plus and minus zoom; the arrow keys move it.' });
  const gutter = () => Math.min(150, canvas.clientWidth / 4);
  const plotWidth = () => canvas.clientWidth - gutter();
  const timeAt = (x, start = from, end = to) => start + (x - gutter()) / plotWidth() * (end - start);

  function drawAxis(context, xOf) {
    const rough = (to - from) / (plotWidth() / 110);
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => power * factor >= rough);
    const digits = clamp(Math.ceil(Math.log10(to / step)) + 1, 1, 15);
    for (let count = 0, tick; count < 100 && (tick = (Math.ceil(from / step) + count) * step) <= to; count++) {
      context.fillStyle = themeColor('--line');
      context.fillRect(Math.round(xOf(tick)), 4, 1, height);
      context.fillStyle = themeColor('--soft');
      context.fillText(time(tick, digits), xOf(tick) + 5, 11);
    }
  }

  function drawSlices(context, xOf, left, right) {
    // Of the slices that fall on one pixel of a row, only the first is drawn.
    const drawnTo = new Map();
    for (const slice of drawn) {
      if (slice.end < from || slice.start > to) continue;
      const [x, end] = [Math.max(xOf(slice.start), left), Math.min(xOf(slice.end), right)];
      const isFaint = !choice.covers(slice.range);
      const row = isFaint ? -slice.y : slice.y;
      if (end <= drawnTo.get(row)) continue;
      const width = Math.max(end - x - (end - x > 3 ? 1 : 0), 1);
      drawnTo.set(row, x + width);
      context.globalAlpha = isFaint ? 0.18 : 1;
      context.fillStyle = slice.color;
      context.fillRect(x, slice.y, width, ROW_HEIGHT - 1);
      if (width < 26) continue;
      context.fillStyle = isFaint ? themeColor('--ink') : inkOn(slice.color);
      context.fillText(fitText(context, slice.name, width - 8), x + 4, slice.y + ROW_HEIGHT / 2);
    }
    context.globalAlpha = 1;
  }

  function drawArrows(context, xOf) {
    const head = (wait) => (wait.to.kind === 'blocked' ? wait.to.end : wait.to.start);
    const inView = (moment) => from <= moment && moment <= to;
    const shown = waits.filter((wait) => (inView(wait.from.end) || inView(head(wait)))
      && (choice.covers(wait.from.range) || choice.covers(wait.to.range)));
    crowded.hidden = shown.length <= ARROWS_AT_ONCE;
    if (!crowded.hidden) return;
    context.globalAlpha = shown.length > 60 ? 0.4 : 0.85;
    for (const wait of shown) {
      const [x, y] = [xOf(wait.from.end), wait.from.y + ROW_HEIGHT / 2];
      const [toX, toY] = [xOf(head(wait)), wait.to.y + ROW_HEIGHT / 2];
      const angle = Math.atan2(toY - y, toX - x);
      context.strokeStyle = context.fillStyle = themeColor(wait.inferred ? '--inferred' : '--ink');
      context.setLineDash(wait.inferred ? [4, 2] : []);
      context.beginPath();
      context.moveTo(x, y);
      context.lineTo(toX, toY);
      context.stroke();
      context.beginPath();
      context.moveTo(toX, toY);
      for (const side of [-0.45, 0.45]) context.lineTo(toX - 7 * Math.cos(angle + side), toY - 7 * Math.sin(angle + side));
      context.fill();
    }
    context.globalAlpha = 1;
  }

  function drawOverview(left, width) {
    const context = sizedContext(overview, OVERVIEW_HEIGHT);
    const place = (moment) => (moment - first) / (last - first) * width;
    const busy = new Float64Array(Math.ceil(width) + 1);
    for (const slice of tracks.flatMap((track) => (track.device === null ? [] : track.slices))) {
      const [start, end] = [place(slice.start), place(slice.end)];
      for (let x = Math.floor(start); x < end; x++) busy[x] += Math.min(end, x + 1) - Math.max(start, x);
    }
    context.fillStyle = themeColor('--stripe');
    context.fillRect(left, 0, width, OVERVIEW_HEIGHT);
    context.fillStyle = themeColor('--wash');
    context.fillRect(left + place(from), 0, place(to) - place(from), OVERVIEW_HEIGHT);
    context.fillStyle = themeColor('--soft');
    context.fillText(fitText(context, 'Devices busy', left - 8), 6, OVERVIEW_HEIGHT / 2);
    context.globalAlpha = 0.45;
    busy.forEach((share, x) => share && context.fillRect(left + x, OVERVIEW_HEIGHT, 1, -clamp(share * (OVERVIEW_HEIGHT - 6), 1, OVERVIEW_HEIGHT - 6)));
    context.globalAlpha = 1;
    context.strokeStyle = themeColor('--accent');
    context.lineWidth = 2;
    context.strokeRect(left + place(from), 1, Math.max(place(to) - place(from) - 1, 1), OVERVIEW_HEIGHT - 2);
  }

  function draw() {
    const [left, width] = [gutter(), plotWidth()];
    if (!width) return;
    const context = sizedContext(canvas, height);
    const xOf = (moment) => left + (moment - from) / (to - from) * width;
    tracks.forEach((track, at) => {
      context.fillStyle = themeColor(at % 2 ? '--card' : '--stripe');
      context.fillRect(0, track.y, left + width, track.height);
      const owner = fitText(context, track.device === null ? 'host' : rank.devices[track.device].id, left / 2);
      const [indent, y] = [context.measureText(owner).width + 12, track.y + (TRACK_GAP + ROW_HEIGHT) / 2];
      context.fillStyle = themeColor('--soft');
      context.fillText(owner, 6, y);
      context.fillStyle = themeColor('--ink');
      context.fillText(fitText(context, track.name, left - indent - 4), indent, y);
    });
    context.rect(left, 0, width, height);
    context.clip();
    drawAxis(context, xOf);
    drawSlices(context, xOf, left, left + width);
    drawArrows(context, xOf);
    drawOverview(left, width);
    span.textContent = `${time(to - from)} of ${time(last - first)}`;
  }

  function show(start, end) {
    const length = clamp(end - start, 100, last - first);
    from = clamp(start, first, last - length);
    to = from + length;
    draw();
  }

  function zoom(factor, fixed = (from + to) / 2) {
    show(fixed - (fixed - from) * factor, fixed + (to - fixed) * factor);
  }

  function showAround(some) {
    const [start, end] = extent(some);
    if (some.length) show(start - (end - start) / 40, end + (end - start) / 40);
  }

  // One call of a range, with the work that it queued before its next call.
  function showCall(call) {
    const isInside = choice.inside(call.range);
    const isCall = (slice) => slice.range === call.range && slice.kind === call.kind;
    const calls = slices.filter(isCall).sort((a, b) => a.start - b.start);
    const [ordinal, queued] = [calls.indexOf(call), []];
    for (const track of tracks.filter((track) => track.device !== null)) {
      // Which call queued a slice is not recorded. Calls that all queue alike can be counted off.
      const work = track.slices.filter((slice) => isInside(slice.range));
      const each = work.length / calls.length;
      if (Number.isInteger(each)) queued.push(work.slice(ordinal * each, (ordinal + 1) * each));
    }
    showAround([call, ...queued.flat()]);
  }

  function sliceAt({ offsetX, offsetY }) {
    const [moment, slack] = [timeAt(offsetX), 2 * (to - from) / plotWidth()];
    const row = offsetX < gutter() ? [] : drawn.filter(({ y, start, end }) =>
      y <= offsetY && offsetY < y + ROW_HEIGHT && start - slack <= moment && moment <= end + slack);
    return row.find(({ start, end }) => start <= moment && moment <= end) ?? row[0];
  }

  function describe(slice) {
    const path = [];
    for (let at = slice.range; at; at = rank.ranges[at][1]) path.unshift(rank.ranges[at][0]);
    const duration = slice.end - slice.start;
    const rate = slice.bytes && duration ? `, ${amount(slice.bytes / duration * 1e9, 'B/s')}` : '';
    return [
      slice.name,
      `${slice.kind}, ${time(duration)}, from ${time(slice.start, 6)}`,
      slice.bytes !== null && amount(slice.bytes, 'B') + rate,
      slice.value !== null && `value ${slice.value}`,
      path.join(' › '),
      ...waits.filter((wait) => wait.to === slice).slice(0, 4)
        .map((wait) => `waited for ${wait.from.name}${wait.inferred ? ' (inferred)' : ''}`),
    ];
  }

  let grabbed = null;
  const grab = (target, moment) => (event) => {
    grabbed = moment(event.offsetX);
    target.setPointerCapture(event.pointerId);
  };
  const inOverview = (x) => timeAt(x, first, last);
  const release = { onlostpointercapture: () => (grabbed = null) };
  fill(overview, {
    ...release,
    onpointerdown: grab(overview, inOverview),
    onpointermove({ offsetX }) {
      if (grabbed !== null) show(Math.min(grabbed, inOverview(offsetX)), Math.max(grabbed, inOverview(offsetX)));
    },
  }, []);
  fill(canvas, {
    ...release,
    onpointerdown: grab(canvas, timeAt),
    onpointerleave: hideTip,
    onpointermove(event) {
      const slice = grabbed === null && sliceAt(event);
      if (slice) showTip(event.clientX, event.clientY, describe(slice));
      else hideTip();
      const shift = grabbed - timeAt(event.offsetX);
      if (grabbed !== null) show(from + shift, to + shift);
    },
    ondblclick(event) {
      const slice = sliceAt(event);
      if (slice) (slice.kind === 'range' ? showCall(slice) : showAround([slice]));
    },
    onwheel(event) {
      // A plain wheel goes on scrolling the page.
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      zoom(Math.exp(clamp(event.deltaY, -40, 40) / 100), timeAt(event.offsetX));
    },
    onkeydown(event) {
      const move = { ArrowLeft: -1, ArrowRight: 1, a: -1, d: 1 }[event.key] * (to - from) / 8;
      const factor = { '+': 0.5, '=': 0.5, '-': 2, 'w': 0.5, 's': 2 }[event.key];
      if (event.ctrlKey || event.metaKey || !(move || factor)) return;
      event.preventDefault();
      if (move) show(from + move, to + move);
      else zoom(factor);
    },
  }, []);

  const button = (text, label, onclick) => html('button', { 'aria-label': label, 'title': label, onclick }, text);
  const span = html('output');
  const crowded = html('span', {}, 'Zoom in to see the waits.');
  const kinds = Object.keys(KIND_COLORS).filter((kind) => slices.some((slice) => slice.kind === kind));
  replaceAll(section,
    html('div', { class: 'bar' }, heading,
      html('div', { class: 'tabs' },
        button('+', 'Zoom in', () => zoom(0.5)), button('−', 'Zoom out', () => zoom(2)), button('All', 'Show all', () => show(first, last))),
      span,
      html('p', { class: 'hint' }, 'Ctrl and the wheel zoom. Drag to move. Double-click a slice to fit it.')),
    overview, html('div', { class: 'scroll' }, canvas),
    html('div', { class: 'legend' },
      kinds.map((kind) => html('span', {}, swatch(KIND_COLORS[kind]), kind)),
      waits.some((wait) => !wait.inferred) ? html('span', {}, html('span', { class: 'arrow' }), 'wait') : null,
      waits.some((wait) => wait.inferred) ? html('span', {}, html('span', { class: 'arrow inferred' }), 'inferred wait') : null,
      crowded, leftOut ? html('span', {}, `${leftOut} more tracks are in the trace for Perfetto.`) : null));

  choice.listeners.push(() => {
    // A range inside a graph's replay has no calls, so it shows within the range around it.
    const called = slices.filter(({ kind }) => kind === 'range' || kind === 'span');
    const hasCalls = new Set(called.map(({ range }) => range));
    let range = choice.range;
    while (range && !hasCalls.has(range)) range = rank.ranges[range][1];
    const calls = called.filter((slice) => slice.range === range);
    // The first call often compiles or warms up, so a later one is more typical.
    if (calls.length) showCall(calls[calls.length >> 1]);
    else draw();
  });
  return draw;
}
