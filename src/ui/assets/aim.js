// Keeps a change of the page from changing what a click or a key will do. It is served in front of app.js.
//
// A link or a button that moves away from under the pointer, or goes while it has the focus, stays as a floating copy
// until the user leaves it. One that arrives under a pointer or a finger ignores the tap that was on its way.
"use strict";

const CONTROLS = "a[href], button";
// How long it takes to notice that something has moved.
const REACTION_MS = 700;

let pointer;
let pointerMovedAt = -Infinity;
let isPressed = false;
let isTouch = false;
const movedAt = new WeakMap();

// What a control does. A button's facts are part of that, and its form's random number is not.
function effect(control) {
  const form = control?.form;
  return control && (control.getAttribute("href") ?? (form ? `${form.getAttribute("action")} ${form.elements.seen?.value}` : control.id));
}

const underPointer = () => pointer && document.elementFromPoint(pointer.x, pointer.y)?.closest(CONTROLS);

function note(control) {
  if (!control?.closest("main")) return undefined;
  return { effect: effect(control), box: control.getBoundingClientRect(), copy: (control.form ?? control).cloneNode(true) };
}

function pin({ box, copy }) {
  const holder = document.body.appendChild(document.createElement("div"));
  holder.className = "pinned";
  holder.title = "The page has changed. This stays until you move away from it.";
  Object.assign(holder.style, { left: `${box.left + scrollX}px`, top: `${box.top + scrollY}px`, minWidth: `${box.width}px`, minHeight: `${box.height}px` });
  holder.append(copy);
  return holder.querySelector(CONTROLS);
}

function unpin() {
  for (const holder of document.querySelectorAll(".pinned")) {
    if (!holder.contains(underPointer()) && !holder.contains(document.activeElement)) holder.remove();
  }
}

function places() {
  const place = (control, { left, top } = control.getBoundingClientRect()) => [control, `${Math.round(left)} ${Math.round(top)} ${effect(control)}`];
  return [...document.querySelectorAll(`main :is(${CONTROLS})`)].map((control) => place(control));
}

// Whether the user is on the way to a click, so that the page had better keep still.
function isAiming() {
  return isPressed || performance.now() - pointerMovedAt < REACTION_MS;
}

function keepingAim(change) {
  const [pointed, focused] = [underPointer(), document.activeElement.closest(CONTROLS)].map(note);
  const before = new Set(places().map(([, place]) => place));
  change();
  for (const [control, place] of places()) if (!before.has(place)) movedAt.set(control, performance.now());
  const pinned = pointed && effect(underPointer()) !== pointed.effect ? pin(pointed) : undefined;
  if (pointed) movedAt.delete(underPointer());
  if (focused && effect(document.activeElement.closest(CONTROLS)) !== focused.effect) {
    const same = [...document.querySelectorAll(`main :is(${CONTROLS})`), pinned].find((control) => effect(control) === focused.effect);
    (same ?? pin(focused)).focus({ preventScroll: true });
  }
}

function follow(event) {
  if (event.pointerType === "touch") return;
  // Browsers also tell of a pointer that is at rest, when the page moves under it.
  if (event.clientX !== pointer?.x || event.clientY !== pointer?.y) pointerMovedAt = performance.now();
  pointer = { x: event.clientX, y: event.clientY };
  unpin();
}

document.addEventListener("pointerover", follow);
document.addEventListener("pointermove", follow);
document.documentElement.addEventListener("pointerleave", () => ((pointer = undefined), unpin()));
document.addEventListener("pointerdown", (event) => ([isPressed, isTouch] = [true, event.pointerType === "touch"]));
document.addEventListener("wheel", () => (pointerMovedAt = performance.now()), { passive: true });
for (const name of ["pointerup", "pointercancel", "contextmenu"]) document.addEventListener(name, () => (isPressed = false));
document.addEventListener("focusin", unpin);

document.addEventListener("click", (event) => {
  const control = event.target.closest(CONTROLS);
  // A key makes a click with no count.
  if (!control || event.detail === 0) return;
  const moved = movedAt.get(control) ?? -Infinity;
  const hasArrived = isTouch ? performance.now() - Math.max(moved, 0) < REACTION_MS : moved > pointerMovedAt;
  // The second half of a double click may land on the next page, as may that of a double tap.
  if ((hasArrived || event.detail > 1) && control.closest("main, .pinned")) event.preventDefault();
  movedAt.delete(control);
});
