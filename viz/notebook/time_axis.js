// Zooms a chart along time. Rows keep their height, and text keeps its shape.

const MOST_ZOOM = 1000;

function showChart(image) {
  const viewer = new Viewer(image);
  steer(viewer, new TimeAxis(viewer.svg), 'click a cell to pin its details');
  explainCells(viewer);
}

/** The camera of a chart. It shows the plot from the x of `start` on, `scale` times as wide. */
class TimeAxis {
  constructor(svg) {
    this.svg = svg;
    [this.left, this.right] = svg.dataset.plot.split(' ').map(Number);
    this.seconds = svg.dataset.seconds.split(' ').map(Number);
    this.groups = [...svg.querySelectorAll('.piper-time')];
    this.labels = [...svg.querySelectorAll('.piper-time text')].map(text => ({
      text, x: Number(text.getAttribute('x')),
      room: Number(text.dataset.room), needs: Number(text.dataset.needs),
    }));
    this.ticks = svg.querySelector('.piper-ticks');
    this.firstTicks = [...this.ticks.children];
    for (const group of this.groups) this.clipToPlot(group);
    for (const shape of svg.querySelectorAll('.piper-time :not(text, title)')) {
      shape.setAttribute('vector-effect', 'non-scaling-stroke');
    }
    this.reset();
  }

  /** An inner SVG clips what it holds, and unlike a clipPath it needs no id. */
  clipToPlot(group) {
    const x = this.left - 0.5, width = this.right - this.left + 1;
    const height = this.svg.viewBox.baseVal.height;
    const inner = document.createElementNS(this.svg.namespaceURI, 'svg');
    group.replaceWith(setAttributes(inner, {x, width, height, viewBox: `${x} 0 ${width} ${height}`}));
    inner.append(group);
  }

  isZoomed() {
    return this.scale > 1;
  }

  reset() {
    this.show(this.left, 1);
  }

  zoom(factor, clientX) {
    const matrix = this.svg.getScreenCTM();
    const offset = clamp((clientX - matrix.e) / matrix.a, this.left, this.right) - this.left;
    const scale = clamp(this.scale * factor, 1, MOST_ZOOM);
    this.show(this.start + offset / this.scale - offset / scale, scale);
  }

  pan(dx) {
    this.show(this.start - dx / this.svg.getScreenCTM().a / this.scale, this.scale);
  }

  show(start, scale) {
    this.scale = scale;
    this.start = clamp(start, this.left, this.right - (this.right - this.left) / scale);
    const transform = `matrix(${scale} 0 0 1 ${this.shownAt(0)} 0)`;
    for (const group of this.groups) group.setAttribute('transform', transform);
    for (const label of this.labels) this.placeLabel(label);
    this.ticks.replaceChildren(...(this.isZoomed() ? this.newTicks() : this.firstTicks));
    this.svg.style.cursor = this.isZoomed() ? 'grab' : '';
  }

  /** Where an x of the whole chart now lies. */
  shownAt(x) {
    return this.left + (x - this.start) * this.scale;
  }

  /** Centres a label in the visible part of its cell, if it fits there. */
  placeLabel({text, x, room, needs}) {
    const from = Math.max(this.left, this.shownAt(x - room / 2));
    const to = Math.min(this.right, this.shownAt(x + room / 2));
    const fits = to - from >= needs;
    text.setAttribute('visibility', fits ? 'visible' : 'hidden');
    if (!fits) return;
    const shift = ((from + to) / 2 - x - this.shownAt(0)) / this.scale;
    text.setAttribute('transform', `matrix(${1 / this.scale} 0 0 1 ${shift} 0)`);
  }

  /** Makes ticks at round times, as copies of the chart's own first mark and label. */
  newTicks() {
    const [first, last] = this.seconds, width = this.right - this.left;
    const perUnit = (last - first) / width;
    const from = first + (this.start - this.left) * perUnit, span = (last - first) / this.scale;
    const em = Number(this.svg.getAttribute('font-size'));
    const least = span / Math.max(2, Math.floor(width / (9 * em)));
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10, 20].find(factor => power * factor >= least);
    const mark = this.firstTicks.find(each => each.tagName !== 'text');
    const label = this.firstTicks.find(each => each.tagName === 'text');
    const ticks = [];
    for (let count = Math.ceil(from / step); count * step <= from + span; count++) {
      const x = this.shownAt(this.left + (count * step - first) / perUnit);
      const transform = `translate(${x - mark.points[0].x} 0)`;
      ticks.push(setAttributes(mark.cloneNode(), {transform}));
      const text = setAttributes(label.cloneNode(), {x});
      text.textContent = timeLabel(count * step, step, from + span);
      const isCutOff = x + 0.3 * em * text.textContent.length > this.svg.viewBox.baseVal.width;
      if (!isCutOff) ticks.push(text);
    }
    return ticks;
  }
}

/** Writes a time in the unit that suits `latest`, with enough digits to tell `step` apart. */
function timeLabel(seconds, step, latest) {
  if (!seconds) return '0';
  const [unit, size] = latest >= 1 ? ['s', 1] : latest >= 1e-3 ? ['ms', 1e-3] : ['us', 1e-6];
  const digits = Math.max(0, Math.ceil(-Math.log10(step / size) - 1e-9));
  return `${(seconds / size).toFixed(digits)} ${unit}`;
}
