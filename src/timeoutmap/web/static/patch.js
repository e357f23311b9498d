// Makes the live page match a fresh copy by changing only what differs. Replacing the nodes would
// drop the reader's selection and focus, and swallow a click on a link that was replaced under it.

/** Bring the children of `live` up to date with those of `fresh`, which is used up. */
export function patch(live, fresh) {
  const spare = new Map([...live.childNodes].map((node) => [identity(node), []]));
  for (const node of live.childNodes) spare.get(identity(node)).push(node);
  const pairs = [...fresh.childNodes].map((node) => [spare.get(identity(node))?.shift(), node]);
  let holds = false;

  for (const gone of [...spare.values()].flat()) {
    if (!isInUse(gone)) gone.remove();
    else if (gone instanceof Element) markHeld(gone, true);
    else holds = true;
  }

  const leftOver = new Set([...spare.values()].flat());
  let next = live.firstChild;
  for (const [old, node] of pairs) {
    while (leftOver.has(next)) next = next.nextSibling;
    // Moving a node takes its selection and focus away. So one that is in use stays where it is,
    // and the nodes that it jumps over are moved behind it when their turn comes.
    if (old && (old === next || isInUse(old))) {
      if (next && !(old.compareDocumentPosition(next) & Node.DOCUMENT_POSITION_FOLLOWING)) {
        next = old.nextSibling;
      }
    } else {
      live.insertBefore(old ?? node, next);
    }

    if (old instanceof Element) {
      copyAttributes(old, node);
      patch(old, node);
    } else if (old && old.data !== node.data) {
      if (isSelected(old) && old.data.trim()) holds = true;
      else old.data = node.data;
    }
  }
  markHeld(live, holds);
}

// Rows carry a `data-id`, so that a row follows its key when others come and go around it.
function identity(node) {
  return `${node.nodeName} ${node.dataset?.id ?? ""}`;
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

function isInUse(node) {
  const isBlank = node instanceof Text && !node.data.trim();
  return !isBlank && (isSelected(node) || node.contains(document.activeElement));
}

// What is kept for the reader's sake is out of date, and the stylesheet makes it look so.
function markHeld(element, isHeld) {
  element.toggleAttribute("data-held", isHeld);
}

function copyAttributes(live, fresh) {
  for (const name of live.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) live.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (live.getAttribute(name) !== value) live.setAttribute(name, value);
  }
}
