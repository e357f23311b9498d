// What people write reaches the page only as text nodes, so it stays text. Each piece has an
// element with a direction of its own, so right-to-left text can't reorder what stands beside it.

import { openLink } from "./link.js";
import { keepMood } from "./mood.js";

const $ = (id) => document.getElementById(id);
const query = new URLSearchParams(location.search);
const room = query.get("room") || "lobby";
let me = query.get("name");

let contacts = new Map(); // name -> {user, status, seen, info}
let members = new Set(), typists = new Set();
const shown = new Set(); // each connection repeats the recent messages
const unsent = new Map(); // id -> {text, item}, until the server sends it back
let hasArrived = false;
let activeAt = Date.now(), awayAfter = Infinity;
let send, myMood;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function atMostEvery(milliseconds, action) {
  let last = -Infinity;
  const limited = () => {
    if (performance.now() - last < milliseconds) return;
    last = performance.now();
    action();
  };
  return Object.assign(limited, { reset: () => (last = -Infinity) });
}

const bdi = (text, className = "") => element("bdi", { className }, text);
const clockTime = new Intl.DateTimeFormat([], { timeStyle: "short" });
const dateAndTime = new Intl.DateTimeFormat([], {
  month: "short", day: "numeric", hour: "numeric", minute: "2-digit",
});

// After a long cut the server takes us for a new arrival, so only the page knows that we are idle.
function heartbeat() {
  send("heartbeat", { away: document.hidden || Date.now() - activeAt > awayAfter * 1000 });
}

function activity() {
  activeAt = Date.now();
  send("activity");
}

const isAtEnd = (log) => log.scrollHeight - log.scrollTop - log.clientHeight < 20;
const scrollToEnd = (log) => (log.scrollTop = log.scrollHeight);

// Turning a phone changes the log's size, and may scroll it, though the reader hasn't moved.
function stayAtEndOnResize(log) {
  const measure = () => `${log.clientWidth} ${log.clientHeight}`;
  let size, wasAtEnd = true;
  log.onscroll = () => {
    if (measure() === size) wasAtEnd = isAtEnd(log);
  };
  new ResizeObserver(() => {
    size = measure();
    if (wasAtEnd) scrollToEnd(log);
  }).observe(log);
}

const handlers = {
  Hello({ user, rooms, ...timers }) {
    me = user;
    awayAfter = timers.awayAfter;
    $("chat").classList.remove("cut-off");
    $("me").replaceChildren("Signed in as ", bdi(me));
    if (hasArrived) return; // opening the page is something a person did; reconnecting is not
    hasArrived = true;
    if (!document.hidden) activity();
    $("rooms").replaceChildren(...rooms.map((name) => element("a", {
      href: `?${new URLSearchParams({ name: me, room: name })}`,
      ariaCurrent: name === room ? "page" : null,
    }, `# ${name}`)));
  },
  Ping({ storeIsUp }) {
    heartbeat();
    $("chat").classList.toggle("store-down", !storeIsUp);
    for (const [id, { text }] of unsent) send("say", { id, text }); // a repeat does no harm
  },
  Room(news) {
    members = new Set(news.members);
    typists = new Set(news.typists);
  },
  MemberJoined: ({ user }) => members.add(user),
  MemberLeft: ({ user }) => members.delete(user),
  TypingStarted: ({ user }) => typists.add(user),
  TypingStopped: ({ user }) => typists.delete(user),
  Contacts(news) {
    contacts = new Map(news.contacts.map((each) => [each.user, each]));
    if (contacts.has(me)) myMood.compare(contacts.get(me).info);
  },
  Contact(news) {
    contacts.set(news.user, { ...contacts.get(news.user), ...news });
    if (news.user === me && "info" in news) myMood.compare(news.info);
  },
  Message({ user, id, text, at }) {
    if (shown.has(`${user}\n${id}`)) return;
    shown.add(`${user}\n${id}`);
    const log = $("log"), wasAtEnd = isAtEnd(log);
    unsent.get(id)?.item.remove();
    unsent.delete(id);
    let next = null, previous = $("messages").lastChild; // a snapshot comes in any order
    while (previous?.at > at) [next, previous] = [previous, previous.previousSibling];
    const item = Object.assign(messageItem(user, clockTime.format(at), text), { at });
    $("messages").insertBefore(item, next);
    if (wasAtEnd) scrollToEnd(log);
  },
};

function messageItem(user, note, text) {
  const body = element("p", { dir: "auto" }, text);
  return element("li", {}, bdi(user, "name"), element("small", {}, note), body);
}

function personItem({ user, status, seen, info }) {
  const note = status === "offline" ? `last seen ${dateAndTime.format(new Date(seen))}` : status;
  const mood = info?.mood ? [bdi(info.mood, "mood")] : [];
  return element("li", { className: status }, bdi(user), ...mood, element("small", {}, note));
}

function render() {
  const rank = ({ status }) => ["online", "away", "offline"].indexOf(status);
  const people = [...contacts.values()]
    .filter(({ status, seen }) => status !== "offline" || seen)
    .sort((a, b) => rank(a) - rank(b) || a.user.localeCompare(b.user));
  const isHere = ({ user, status }) => members.has(user) && status !== "offline";
  $("here").replaceChildren(...people.filter(isHere).map(personItem));
  $("elsewhere").replaceChildren(...people.filter((each) => !isHere(each)).map(personItem));

  const others = [...typists].filter((name) => name !== me);
  const names = new Intl.ListFormat("en").formatToParts(others).map(({ value }) => bdi(value));
  const verb = others.length > 1 ? " are typing…" : " is typing…";
  $("typing").replaceChildren(...names, others.length ? verb : "");
}

function say(text) {
  const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
  unsent.set(id, { text, item: $("unsent").appendChild(messageItem(me, "not sent yet", text)) });
  scrollToEnd($("log"));
  activity();
  send("say", { id, text });
}

function showDoor(reason = "", isBadRoom = false) {
  $("chat").hidden = true;
  $("door").hidden = false;
  $("reason").textContent = reason;
  $("door").elements.name.value = me ?? "";
  $("door").elements.room.value = isBadRoom ? "lobby" : room;
}

function start() {
  $("chat").hidden = false;
  $("title").textContent = `# ${room}`;
  send = openLink({ name: me, room }, {
    onNews(news) {
      handlers[news.type]?.(news); // after a deploy the server may be newer than this page
      if (news.type !== "Ping" && news.type !== "Message") render();
    },
    onCutOff: () => $("chat").classList.add("cut-off"),
    onRefused: showDoor,
  });
  myMood = keepMood(me, $("mood"), (info) => send("mood", info));
  stayAtEndOnResize($("log"));

  const typing = atMostEvery(2000, () => send("typing"));
  $("text").oninput = () => {
    if ($("text").value) return typing();
    typing.reset();
    send("stop_typing");
  };
  $("compose").onsubmit = (event) => {
    event.preventDefault();
    if ($("text").value.trim()) say($("text").value);
    $("text").value = "";
    typing.reset();
  };

  const onInput = atMostEvery(5000, activity);
  for (const type of ["pointerdown", "pointermove", "wheel", "keydown"]) {
    addEventListener(type, onInput, { passive: true });
  }
  // A tab that is closing is hidden first. The delay spares everyone that moment of "away".
  document.onvisibilitychange = () => document.hidden ? setTimeout(heartbeat, 500) : activity();
  onbeforeunload = (event) => {
    if (unsent.size) event.preventDefault();
  };
}

if (me) start();
else showDoor();
