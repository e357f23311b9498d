// Names and messages reach the page only through `textContent`, so they stay text.

const $ = (id) => document.getElementById(id);
const query = new URLSearchParams(location.search);
const me = query.get("name")?.trim();
const room = query.get("room") ?? "lobby";

const people = new Map(); // name -> {status, member, lastSeen}
const typists = new Set();
let socket, heartbeats;

function element(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function send(type, fields = {}) {
  if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ type, ...fields }));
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

const clockTime = (date) => date.toLocaleTimeString([], { timeStyle: "short" });
const update = (user, fields) => people.set(user, { ...people.get(user), ...fields });
const heartbeat = () => send("heartbeat", { away: document.hidden });

const handlers = {
  Hello({ rooms, period }) {
    handlers.Gap();
    heartbeats = setInterval(heartbeat, period * 1000);
    $("me").textContent = `Signed in as ${me}`;
    $("rooms").replaceChildren(...rooms.map((name) => element("a", `# ${name}`, {
      href: `?${new URLSearchParams({ name: me, room: name })}`,
      ariaCurrent: name === room ? "page" : null,
    })));
  },
  Gap() { // a fresh snapshot follows
    people.clear();
    typists.clear();
  },
  StatusChanged: ({ user, status, last_seen }) => update(user, { status, lastSeen: last_seen }),
  MemberJoined: ({ user, status }) => update(user, { status, member: true }),
  MemberLeft: ({ user }) => update(user, { member: false }),
  TypingStarted: ({ user }) => typists.add(user),
  TypingStopped: ({ user }) => typists.delete(user),
  Message({ user, text }) {
    const item = element("li", "");
    item.append(element("b", user), element("small", clockTime(new Date())), element("p", text));
    $("messages").append(item);
    item.scrollIntoView();
  },
};

function render() {
  const order = ["online", "away", "offline"];
  const shown = [...people]
    .filter(([, { member, status }]) => member || status === "offline")
    .sort(([a, x], [b, y]) => order.indexOf(x.status) - order.indexOf(y.status) || a.localeCompare(b));
  $("people").replaceChildren(...shown.map(([name, { status, lastSeen }]) => {
    const item = element("li", "", { className: status });
    const note = status === "offline" && lastSeen ? `last seen ${clockTime(new Date(lastSeen))}` : status;
    item.append(element("span", name), element("small", note));
    return item;
  }));
  const others = [...typists].filter((name) => name !== me);
  $("typing").textContent = others.length
    ? `${new Intl.ListFormat("en").format(others)} ${others.length > 1 ? "are" : "is"} typing…`
    : "";
}

function connect() {
  const address = new URL(`socket?${new URLSearchParams({ name: me, room })}`, location.href);
  socket = new WebSocket(address.href.replace(/^http/, "ws"));
  socket.onmessage = ({ data }) => {
    const news = JSON.parse(data);
    handlers[news.type](news);
    render();
  };
  socket.onclose = () => {
    clearInterval(heartbeats);
    $("me").textContent = "Reconnecting…";
    setTimeout(connect, 1000);
  };
}

function start() {
  $("title").textContent = `# ${room}`;
  const typing = atMostEvery(2000, () => send("typing"));
  $("text").oninput = () => {
    if ($("text").value) return typing();
    typing.reset();
    send("stop_typing");
  };
  $("compose").onsubmit = (event) => {
    event.preventDefault();
    if ($("text").value.trim()) send("say", { text: $("text").value });
    $("text").value = "";
    typing.reset();
  };
  document.onpointermove = document.onkeydown = atMostEvery(5000, () => send("activity"));
  document.onvisibilitychange = () => setTimeout(heartbeat, 500); // not for a tab that is closing
  connect();
}

$(me ? "chat" : "door").hidden = false;
if (me) start();
