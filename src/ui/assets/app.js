
// Keeps the page current, and says so when it cannot. Everything else works without it.

const RETRY_MS = 3000;
const OVERDUE_MS = 8000;
const GIVE_UP_MS = 60000;
const LONGEST_AIM_MS = 5000;

const main = document.querySelector("main");
const stale = document.getElementById("stale");
const live = document.getElementById("live");

let updatedAt = new Date();
// Why the last update failed. Only an update that works clears it.
let trouble;
let isPaused = false;
let isFetching = false;
let timer;

// Changes only what differs, so that focus, scrolling and what is typed stay as they are.
function patch(old, next) {
  if (old.isEqualNode(next)) return;
  if (old.nodeName !== next.nodeName) return old.replaceWith(next);
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = next.nodeValue);
  if (old.matches(".filters") && next.matches(".filters")) return;
  for (const name of old.getAttributeNames()) {
    if (!next.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const [olds, nexts] = [[...old.childNodes], [...next.childNodes]];
  nexts.forEach((child, index) => (olds[index] ? patch(olds[index], child) : old.append(child)));
  olds.slice(nexts.length).forEach((child) => child.remove());
}

async function show(page) {
  const arrivedAt = new Date();
  while (isAiming() && new Date() - arrivedAt < LONGEST_AIM_MS) await new Promise((done) => setTimeout(done, 100));
  if (isPaused) return;
  keepingAim(() => patch(main, page.querySelector("main")));
  document.title = page.title;
  updatedAt = arrivedAt;
}

// The notice floats over the page, so that it moves nothing.
function showState() {
  const seconds = Math.round((new Date() - updatedAt) / 1000);
  const age = seconds < 120 ? `${seconds}s` : `${Math.floor(seconds / 60)}m`;
  const why = [trouble, isPaused ? "Updates are paused." : trouble && "Trying again."].filter(Boolean).join(" ");
  // Only a new reason is read out, and not each second of the age.
  const reason = why && `This page is not current. ${why} `;
  if (stale.firstChild.textContent !== reason) stale.firstChild.textContent = reason;
  stale.lastChild.textContent = why && `It is from ${age} ago, ${updatedAt.toISOString().slice(11, 19)} UTC.`;
  stale.className = `notice ${trouble ? "bad" : "warn"}`;
  stale.hidden = !why;
  const state = trouble ? "Not current" : isPaused ? "Paused" : main.querySelector("#refusal") ? "Trying again" : "Live";
  live.textContent = document.body.dataset.state = state;
}

// Returns why the page could not be brought up to date, if it could not.
async function update() {
  let response, page;
  try {
    response = await fetch(location.href, { signal: AbortSignal.timeout(GIVE_UP_MS), redirect: "manual" });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return "The dashboard's server cannot be reached.";
  }
  if (!page.querySelector("main[data-refresh-in]")) {
    return `The server ${response.status ? `answered ${response.status}` : "sent a redirect"}. You may need to reload, or to log in again.`;
  }
  if (response.status >= 500 && !main.querySelector("#refusal")) {
    return `${page.querySelector("h1").textContent}. ${page.getElementById("refusal").textContent}`;
  }
  await show(page);
}

async function refresh() {
  clearTimeout(timer);
  if (isPaused || isFetching || document.hidden) return;
  isFetching = true;
  const overdue = setTimeout(() => (trouble ??= "The answer is taking long."), OVERDUE_MS);
  trouble = await update();
  clearTimeout(overdue);
  isFetching = false;
  showState();
  timer = setTimeout(refresh, trouble ? RETRY_MS : Number(main.dataset.refreshIn));
}

if (main.dataset.refreshIn) {
  live.hidden = false;
  showState();
  setInterval(showState, 1000);
  timer = setTimeout(refresh, Number(main.dataset.refreshIn));
  document.addEventListener("visibilitychange", refresh);
  live.addEventListener("click", () => {
    // While updates fail, a click tries again.
    isPaused = !isPaused && !trouble;
    showState();
    refresh();
  });
}

// A reload or a shared link must not repeat what an action said.
const address = new URL(location.href);
if (address.searchParams.has("done")) {
  address.searchParams.delete("done");
  history.replaceState(null, "", address);
  setTimeout(() => keepingAim(() => document.getElementById("done")?.remove()), 15000);
}

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.closest("input, select")) return;
  event.preventDefault();
  document.getElementById("search").select();
  document.getElementById("search").focus();
});

// Filters that are off stay out of the address.
document.addEventListener("formdata", ({ target, formData }) => {
  if (target.method !== "get") return;
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});
