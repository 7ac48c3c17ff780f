// Keeps a change of the page from changing what a click or a key will do. It is served in front of app.js.
//
// A link or a button that moves away from under the pointer, or goes while it has the focus, stays as a floating copy
// until the user leaves it. One that arrives under a pointer or a finger ignores the tap that was on its way.
"use strict";

const CONTROLS = "a[href], button";
// How long it takes to notice that something has moved.
const REACTION_MS = 700;
const DOUBLE_TAP_MS = 350;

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

const pointedAt = () => pointer && document.elementFromPoint(pointer.x, pointer.y);
const underPointer = () => pointedAt()?.closest(CONTROLS);

function note(control) {
  if (!control?.closest("main")) return undefined;
  // A mail's buttons say nothing of which mail they are for, so all of it stays with them.
  const mail = control.closest(".mails li");
  return { does: effect(control), box: (mail ?? control).getBoundingClientRect(), copy: (mail ?? control.form ?? control).cloneNode(true) };
}

function pin({ does, box, copy }) {
  const holder = document.body.appendChild(document.createElement("div"));
  holder.className = copy.matches("li") ? "pinned mails" : "pinned";
  holder.title = "The page has changed. This stays until you move away from it.";
  Object.assign(holder.style, { left: `${box.left + scrollX}px`, top: `${box.top + scrollY}px`, minWidth: `${box.width}px`, minHeight: `${box.height}px` });
  if (copy.matches("li")) holder.style.width = `${box.width}px`;
  holder.append(copy);
  return [...holder.querySelectorAll(CONTROLS)].find((control) => effect(control) === does);
}

function unpin() {
  for (const holder of document.querySelectorAll(".pinned")) {
    if (!holder.contains(pointedAt()) && !holder.contains(document.activeElement)) holder.remove();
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
  const pinned = pointed && effect(underPointer()) !== pointed.does ? pin(pointed) : undefined;
  if (pointed) movedAt.delete(underPointer());
  if (focused && effect(document.activeElement.closest(CONTROLS)) !== focused.does) {
    const same = [...document.querySelectorAll(`main :is(${CONTROLS})`), pinned].find((control) => effect(control) === focused.does);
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
  const hasArrived = isTouch ? performance.now() - moved < REACTION_MS : moved > pointerMovedAt;
  // The second half of a double click or tap may land on the next page, whose clock starts at the first half.
  const isSecondHalf = event.detail > 1 || (isTouch && performance.now() < DOUBLE_TAP_MS);
  if ((hasArrived || isSecondHalf) && control.closest("main, .pinned")) event.preventDefault();
  movedAt.delete(control);
});
