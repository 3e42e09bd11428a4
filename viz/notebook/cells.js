// The cells of a chart and the points of a plot: hovering shows their details, and a click pins them.

function explainCells(viewer) {
  // Left in place, the browser would show each title a second time.
  for (const title of viewer.svg.querySelectorAll('title')) {
    const cell = title.parentNode;
    setAttributes(cell, {'data-hint': title.textContent, cursor: 'pointer'});
    title.remove();
  }
  let outline = null;
  const pin = cell => {
    outline?.remove();
    if (!cell) return viewer.hideDetails();
    outline = setAttributes(cell.cloneNode(), {
      class: 'piper-pinned', fill: 'none', stroke: SELECTED, 'stroke-width': 2.5, opacity: 1,
      'pointer-events': 'none', 'vector-effect': 'non-scaling-stroke',
    });
    outline.removeAttribute('data-hint');
    cell.parentNode.append(outline);
    const [name, ...lines] = cell.dataset.hint.split('\n');
    const rest = html('div', 'white-space:pre-wrap', lines.join('\n'));
    viewer.showDetails([html('b', '', name), rest], () => pin(null));
  };
  viewer.onHover(target => target.dataset.hint);
  viewer.svg.addEventListener('click', event => pin(event.target.closest('[data-hint]')));
}
