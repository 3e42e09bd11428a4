// The frame that all pictures share: a toolbar, the SVG, a tooltip, and a panel for details.
// Text from a model reaches the page only as text nodes.

/** For what the user has clicked. Red is taken by a picture's own marks. */
const SELECTED = '#1f6feb';
const BORDER = '1px solid #8886';

/** Makes an HTML element. Its children are elements or strings. */
function html(tag, style, ...children) {
  const element = document.createElement(tag);
  element.style.cssText = style;
  element.append(...children);
  return element;
}

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function button(text, label, onClick) {
  const style = `font:inherit;color:inherit;background:#8882;border:${BORDER};border-radius:4px;`;
  const element = html('button', `${style}padding:0 8px;min-width:28px;cursor:pointer`, text);
  element.onclick = onClick;
  return setAttributes(element, {type: 'button', title: label, 'aria-label': label});
}

function clamp(value, low, high) {
  return Math.max(low, Math.min(high, value));
}

/** Takes the place of an image, and shows the SVG in it inline and in the page's colours. */
class Viewer {
  constructor(image) {
    const source = decodeURIComponent(image.getAttribute('src').replace(/^[^,]*,/, ''));
    this.svg = new DOMParser().parseFromString(source, 'image/svg+xml').documentElement;
    this.svg.querySelector('.piper-paper').remove();
    this.svg.style.cssText = 'display:block;max-width:100%;height:auto;user-select:none';
    this.svg.setAttribute('aria-label', image.alt);
    this.toolbar = html('div', 'display:flex;gap:4px;align-items:center;margin:2px 0');
    this.panel = html('div', `display:none;border:${BORDER};border-radius:4px;background:#8881;
      margin:4px 0;padding:6px 10px;max-height:340px;overflow:auto;overflow-wrap:anywhere`);
    setAttributes(this.panel, {role: 'region', 'aria-label': 'Details'});
    this.tooltip = html('div', `display:none;position:absolute;z-index:9;pointer-events:none;
      white-space:pre-wrap;width:max-content;max-width:420px;font-size:12px;line-height:1.35;
      padding:4px 8px;border-radius:4px;background:#222;color:#fff;border:1px solid #888`);
    this.tooltip.setAttribute('role', 'tooltip');
    this.frame = html('div', 'position:relative', this.toolbar, this.svg, this.panel, this.tooltip);
    image.replaceWith(this.frame);
  }

  /** Shows the text that `describe` gives for the element under the pointer. */
  onHover(describe) {
    const style = this.tooltip.style;
    // After a click, the tooltip would cover the neighbours, and the panel says the same.
    let clicked = '';
    this.svg.addEventListener('pointerleave', () => { style.display = 'none'; });
    this.svg.addEventListener('pointerdown', event => {
      clicked = describe(event.target);
      style.display = 'none';
    });
    this.svg.addEventListener('pointermove', event => {
      const text = describe(event.target), isShown = text && text !== clicked && !event.buttons;
      style.display = isShown ? 'block' : 'none';
      if (!isShown) return;
      clicked = '';
      this.tooltip.textContent = text;
      const frame = this.frame.getBoundingClientRect();
      const x = event.clientX - frame.left, y = event.clientY - frame.top;
      const {offsetWidth: width, offsetHeight: height} = this.tooltip;
      style.left = `${clamp(x + 12, 0, frame.width - width)}px`;
      style.top = `${y + 16 + height < frame.height ? y + 16 : Math.max(0, y - 8 - height)}px`;
    });
  }

  showDetails(content, onClose) {
    const close = button('\u00d7', 'Close the details', onClose);
    close.style.float = 'right';
    this.panel.replaceChildren(close, ...content);
    this.panel.style.display = 'block';
    this.panel.scrollTop = 0;
  }

  hideDetails() {
    this.panel.style.display = 'none';
  }
}
