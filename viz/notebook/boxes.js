// The boxes of a graph: a click marks a box and its neighbours, and shows its details.

/** `details` has an entry for each box, as `BoxDetails` in box_details.py describes it. */
function explainBoxes(viewer, plane, details) {
  const boxes = new Map(
    [...viewer.svg.querySelectorAll('[data-box]')].map(box => [box.dataset.box, box]));
  const arrows = [...viewer.svg.querySelectorAll('[data-arrow]')];
  const linesOf = name => [...boxes.get(name).querySelectorAll('text')].map(text => text.textContent);
  const boxAt = target => target.closest('[data-box]')?.dataset.box;

  /** Returns the neighbours on each side, as pairs of a name and the kind of dependency. */
  function neighbours(name) {
    const later = Object.keys(details).filter(other => name in details[other].needs);
    return {
      'Comes after': Object.entries(details[name].needs),
      'Comes before': later.map(other => [other, details[other].needs[name]]),
    };
  }

  /** Fades all but a box and its neighbours. Without a name, it fades nothing. */
  function mark(name) {
    const near = new Set(name ? Object.values(neighbours(name)).flat().map(([other]) => other) : []);
    for (const [other, box] of boxes) {
      box.style.opacity = !name || other === name || near.has(other) ? '' : 0.4;
      const outline = `stroke:${SELECTED};stroke-width:${other === name ? 4 : 2}`;
      box.firstChild.style.cssText = other === name || near.has(other) ? outline : '';
    }
    for (const arrow of arrows) {
      const touches = arrow.dataset.arrow.split(' ').includes(name);
      arrow.style.opacity = !name || touches ? '' : 0.2;
      arrow.style.strokeWidth = touches ? 1.75 : '';
    }
  }

  function link([name, kind]) {
    // Unfolded, the regions of one layer differ only in their ids.
    const [title, ...rest] = linesOf(name), id = details[name].facts.Node;
    const words = [title, ...(id ? [rest[0], id] : rest.slice(0, 2))].filter(Boolean).join(', ');
    const text = kind === 'order' ? `${words} (by order)` : words;
    const element = button(text, `Go to ${text}`, () => {
      select(name);
      plane.goTo(boxes.get(name));
    });
    const background = boxes.get(name).firstChild.getAttribute('fill');
    Object.assign(element.style, {background, color: '#1c1c1c', margin: '1px 4px 1px 0'});
    return element;
  }

  function sourceLine([place, text]) {
    return html('div', '', place, html('span', 'font-family:monospace;margin-left:12px', text));
  }

  function select(name) {
    mark(name);
    if (!name) return viewer.hideDetails();
    const {sources, facts} = details[name], {Tags: tags, ...others} = facts;
    const rows = [
      ['Source', sources.map(sourceLine)],
      ['Tags', [tags]],
      ...Object.entries(neighbours(name)).map(([side, pairs]) => [side, pairs.map(link)]),
      ...Object.entries(others).map(([heading, text]) => [heading, [text]]),
    ];
    const cells = rows.filter(([, content]) => content.length).flatMap(([heading, content]) =>
      [html('div', 'opacity:0.65', heading), html('div', 'white-space:pre-wrap', ...content)]);
    const grid = html('div', 'display:grid;grid-template-columns:max-content 1fr;gap:1px 12px', ...cells);
    viewer.showDetails([html('b', '', linesOf(name).join(', ')), grid], () => select(null));
  }

  for (const box of boxes.values()) box.style.cursor = 'pointer';
  viewer.onHover(target => {
    const name = boxAt(target);
    if (!name) return '';
    const {sources, facts} = details[name];
    return [linesOf(name).join(', '), facts.Node ?? facts.Nodes, sources[0]?.[0] ?? ''].join('\n').trim();
  });
  viewer.svg.addEventListener('click', event => select(boxAt(event.target)));
}
