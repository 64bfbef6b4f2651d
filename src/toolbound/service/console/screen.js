// Draws the current view, and sees to it that a click lands only on a button that the operator has had time to see.
import { patch } from "./dom.js";

// As long as a double click may take, and longer than anyone needs to stop a click that they have begun.
const PAUSE_MS = 500;
const root = document.getElementById("console");
const pauses = new WeakMap();
let view = () => [];

export function show(newView) {
  view = newView;
  redraw();
}

export function redraw() {
  const before = places();
  const card = document.activeElement?.closest(".card");
  const wasInView = card && isInView(card);
  const height = card?.offsetHeight;
  patch(root, [view()]);
  // A tall card that folds would take its verdict out of sight.
  if (wasInView && card.offsetHeight < height) card.scrollIntoView({ block: "nearest" });
  for (const [button, place] of places()) if (before.get(button) !== place) pause(button);
}

function isInView(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

function places() {
  const buttons = [...root.querySelectorAll(".card button")];
  return new Map(buttons.map((button) => [button, placeOf(button.getBoundingClientRect())]));
}

const placeOf = ({ x, y }) => `${Math.round(x)} ${Math.round(y)}`;

// The style sheet takes a paused button out of the pointer's reach. The keyboard needs no pause: focus moves with it.
function pause(button) {
  clearTimeout(pauses.get(button));
  button.dataset.paused = "";
  pauses.set(
    button,
    setTimeout(() => delete button.dataset.paused, PAUSE_MS),
  );
}
