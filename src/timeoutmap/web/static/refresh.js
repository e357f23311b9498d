// Fetches the page again every few seconds, and always says how old its data is.
import { patch } from "./patch.js";

const PERIOD_MS = 2000;
const STALE_AFTER_MS = 10_000;
const PATIENCE_MS = 20_000;
const CLICK_MS = 1500;
const TIME = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const CLOCK = new Intl.DateTimeFormat([], TIME);
const DAY_AND_CLOCK = new Intl.DateTimeFormat([], { month: "short", day: "numeric", ...TIME });

const main = document.querySelector("main");
const age = document.getElementById("age");
const outage = document.getElementById("outage");

let title = document.title;
let problem = outage.textContent;
// This is the wall clock, since `performance.now` can stand still while a laptop sleeps.
let freshAt = problem ? null : Date.now();
let pressedAt = null;
let isFetching = false;
let timer = setTimeout(refresh, PERIOD_MS);

async function refresh() {
  if (isFetching || document.hidden) return; // a hidden tab starts again when it is shown
  isFetching = true;
  clearTimeout(timer);
  try {
    const askedAt = Date.now();
    const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    // A proxy's error page or login form has no such element.
    problem = page.getElementById("outage")?.textContent
      ?? `This page's server gave an answer that isn't the page (HTTP ${response.status}).`;
    // A row that moved between the press and the release would swallow the click.
    const isClicking = pressedAt !== null && Date.now() - pressedAt < CLICK_MS;
    if (!problem && !isClicking) {
      showLocalTimes(page);
      patch(main, page.querySelector("main"));
      [title, freshAt] = [page.title, askedAt];
    }
  } catch {
    problem = "This page's server is not answering.";
  } finally {
    isFetching = false;
    // The wait begins only now, so that a slow search doesn't keep the store busy without a break.
    timer = setTimeout(refresh, PERIOD_MS);
    showFreshness();
  }
}

// The server doesn't know the reader's zone. A time of today needs no date.
function showLocalTimes(page) {
  const now = new Date();
  for (const element of page.querySelectorAll("time")) {
    const time = new Date(element.dateTime);
    const format = time.toDateString() === now.toDateString() ? CLOCK : DAY_AND_CLOCK;
    element.textContent = format.format(time);
    element.title = time.toString();
  }
}

// This has a timer of its own, so the page turns stale even while a request hangs.
function showFreshness() {
  const elapsed = Date.now() - freshAt;
  const isStale = Boolean(problem) || elapsed > STALE_AFTER_MS;
  const when = `${roughly(elapsed / 1000)} ago`;
  document.documentElement.dataset.freshness = isStale ? "stale" : "live";
  document.title = isStale ? `Stale · ${title}` : title;
  setText(outage, problem);
  if (freshAt === null) setText(age, "No data yet. Trying again.");
  else if (isStale) setText(age, `Stale: last updated ${when}. Trying again.`);
  else if (main.querySelector("[data-held]")) setText(age, `Updated ${when}, except what you have selected`);
  else setText(age, `Updated ${when}`);
}

function roughly(seconds) {
  if (seconds < 120) return `${Math.max(Math.floor(seconds), 0)} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds / 3600)} h`;
}

// Writing the same text again would make a screen reader repeat it, and drop a selection in it.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

addEventListener("pointerdown", () => (pressedAt = Date.now()));
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => (pressedAt = null));
document.addEventListener("visibilitychange", () => {
  showFreshness();
  refresh();
});
setText(document.getElementById("zone"), ` · times in ${CLOCK.resolvedOptions().timeZone}`);
showLocalTimes(document);
setInterval(showFreshness, 1000);
showFreshness();
