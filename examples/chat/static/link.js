// A WebSocket that comes back by itself. It knows nothing of the page.

const BAD_NAME = 4000, BAD_ROOM = 4001;

export function openLink(query, { onNews, onCutOff, onRefused }) {
  let socket, timer, device = "", timeout = 15, failures = 0;

  function after(seconds, action) {
    clearTimeout(timer);
    timer = setTimeout(action, seconds * 1000);
  }

  function hangUp() {
    clearTimeout(timer);
    socket.onmessage = socket.onclose = null; // on a dead link, closing can take a minute
    socket.close();
  }

  function retry() {
    hangUp();
    onCutOff();
    // At random, so that a worker's pages don't all come back at once.
    after(Math.min(0.25 * 2 ** failures++, 4) * (0.5 + Math.random()), connect);
  }

  function connect() {
    const search = new URLSearchParams({ ...query, replaces: device });
    socket = new WebSocket(new URL(`socket?${search}`, location.href).href.replace(/^http/, "ws"));
    after(timeout, retry);
    socket.onmessage = ({ data }) => {
      const news = JSON.parse(data);
      if (news.type === "Hello") {
        ({ device, timeout } = news);
        failures = 0;
      }
      after(timeout, retry); // the server pings, so silence means a dead link
      onNews(news);
    };
    socket.onclose = ({ code, reason }) => {
      if (code !== BAD_NAME && code !== BAD_ROOM) return retry();
      hangUp();
      onRefused(reason, code === BAD_ROOM);
    };
  }

  // The back/forward cache keeps a page that was left, and would keep it in its room.
  addEventListener("pagehide", hangUp);
  addEventListener("pageshow", ({ persisted }) => persisted && retry());
  connect();

  return function send(type, fields = {}) {
    if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ type, ...fields }));
  };
}
