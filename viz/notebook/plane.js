// Zooms and pans the picture of a graph, which starts fitted to the cell.

const LEAST_HEIGHT = 320, MOST_HEIGHT = 640;

function showGraph(image) {
  const viewer = new Viewer(image), plane = new Plane(viewer.svg);
  steer(viewer, plane, 'click a box for its source line and neighbours');
  explainBoxes(viewer, plane, JSON.parse(image.dataset.details));
}

/** The camera of a graph. It looks at the point (x, y), `scale` times as close as when all fits. */
class Plane {
  constructor(svg) {
    this.svg = svg;
    this.width = svg.viewBox.baseVal.width;
    this.height = svg.viewBox.baseVal.height;
    // A small picture is not enlarged, and a long thin one gets the height to be zoomed in.
    const ownHeight = Number(svg.getAttribute('height'));
    svg.style.cssText += `;width:100%;aspect-ratio:${this.width}/${this.height};
      min-height:${Math.min(ownHeight, LEAST_HEIGHT)}px;max-height:${Math.min(ownHeight, MOST_HEIGHT)}px;
      outline:${BORDER};outline-offset:-1px;border-radius:4px`;
    this.reset();
  }

  isZoomed() {
    return this.scale > 1;
  }

  reset() {
    this.scale = 1;
    this.draw(this.width / 2, this.height / 2);
  }

  zoom(factor, clientX, clientY) {
    const fixed = this.pointAt(clientX, clientY);
    const closest = Math.max(2, 4 * this.scale / this.pixelsPerPoint());
    const scale = clamp(this.scale * factor, 1, closest), ratio = this.scale / scale;
    this.show(fixed.x + (this.x - fixed.x) * ratio, fixed.y + (this.y - fixed.y) * ratio, scale);
  }

  pan(dx, dy) {
    const pixels = this.pixelsPerPoint();
    this.show(this.x - dx / pixels, this.y - dy / pixels, this.scale);
  }

  /** Moves to an element, and comes closer if its text is too small to read. */
  goTo(element) {
    const box = element.getBoundingClientRect(), pixels = this.pixelsPerPoint();
    const {x, y} = this.pointAt(box.left + box.width / 2, box.top + box.height / 2);
    this.show(x, y, pixels < 0.7 ? this.scale / pixels : this.scale);
  }

  pixelsPerPoint() {
    return this.svg.getScreenCTM().a;
  }

  pointAt(clientX, clientY) {
    return new DOMPoint(clientX, clientY).matrixTransform(this.svg.getScreenCTM().inverse());
  }

  /** Looks as near to (x, y) as it can without leaving the picture. */
  show(x, y, scale) {
    const view = this.svg.getBoundingClientRect();
    const pixels = this.pixelsPerPoint() * scale / this.scale;
    const within = (centre, whole, visible) =>
      visible >= whole ? whole / 2 : clamp(centre, visible / 2, whole - visible / 2);
    this.scale = scale;
    this.draw(within(x, this.width, view.width / pixels), within(y, this.height, view.height / pixels));
  }

  draw(x, y) {
    Object.assign(this, {x, y});
    const width = this.width / this.scale, height = this.height / this.scale;
    this.svg.setAttribute('viewBox', `${x - width / 2} ${y - height / 2} ${width} ${height}`);
    this.svg.style.cursor = this.isZoomed() ? 'grab' : '';
  }
}
