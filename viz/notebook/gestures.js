// Buttons, wheel and dragging. A plain wheel is left to the page, which it scrolls.

/**
 * Lets the user steer a camera, which has zoom(factor, x, y), pan(dx, dy), reset() and isZoomed().
 * Positions and distances are in the window's pixels.
 */
function steer(viewer, camera, hint) {
  const svg = viewer.svg;
  const zoomAtCentre = factor => {
    const box = svg.getBoundingClientRect();
    camera.zoom(factor, box.left + box.width / 2, box.top + box.height / 2);
  };
  viewer.toolbar.append(
    button('+', 'Zoom in', () => zoomAtCentre(2)),
    button('\u2212', 'Zoom out', () => zoomAtCentre(0.5)),
    button('Reset', 'Reset the zoom', () => camera.reset()),
    html('span', 'opacity:0.65;font-size:11px;margin-left:6px',
      `Ctrl + scroll or pinch to zoom, drag to pan, ${hint}`),
  );

  svg.addEventListener('wheel', event => {
    // Some browsers count a wheel's steps in lines.
    const unit = event.deltaMode ? 20 : 1;
    const sideways = event.shiftKey ? event.deltaX || event.deltaY : event.deltaX;
    if (event.ctrlKey || event.metaKey) {
      // A pinch on a trackpad arrives as many small steps, and a wheel's notch as one large one.
      const steps = clamp(event.deltaY * unit, -40, 40);
      camera.zoom(Math.exp(-steps / 100), event.clientX, event.clientY);
    } else if (camera.isZoomed() && (event.shiftKey || Math.abs(sideways) > Math.abs(event.deltaY))) {
      camera.pan(-sideways * unit, 0);
    } else {
      return;
    }
    event.preventDefault();
  }, {passive: false});

  let last = null, isDragging = false;
  svg.style.touchAction = 'pan-y pinch-zoom';
  svg.addEventListener('pointerdown', event => {
    last = event.button === 0 && event.isPrimary ? event : null;
    isDragging = false;
  });
  svg.addEventListener('pointermove', event => {
    if (!event.buttons) last = null;
    if (last?.pointerId !== event.pointerId) return;
    const dx = event.clientX - last.clientX, dy = event.clientY - last.clientY;
    if (!isDragging && Math.hypot(dx, dy) < 4) return;
    svg.setPointerCapture(event.pointerId);
    isDragging = true;
    last = event;
    camera.pan(dx, dy);
  });
  // The click that ends a drag selects nothing.
  svg.addEventListener('click', event => {
    if (isDragging) event.stopImmediatePropagation();
  }, {capture: true});
}
