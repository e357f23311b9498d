// The user's own mood. This chat has no database, so the browser keeps the latest mood that it
// knows of, and sends it whenever the server has an older one, or has lost it.

export function keepMood(name, box, send) {
  const key = `mood of ${name}`;
  let mine = { mood: "", at: 0 };

  function keep(info) {
    mine = info;
    box.value = info.mood;
    try {
      localStorage.setItem(key, JSON.stringify(info));
    } catch {} // a browser may refuse, and the mood then lasts as long as the page
  }

  function offer() {
    box.classList.add("unsent");
    send(mine);
  }

  try {
    keep(JSON.parse(localStorage.getItem(key)) ?? mine);
  } catch {}
  box.classList.toggle("unsent", mine.at > 0); // until the server says that it has it

  box.onchange = () => {
    // It must count as later than the mood that it replaces, even if this device's clock is slow.
    keep({ mood: box.value.trim().toWellFormed(), at: Math.max(Date.now(), mine.at + 1) });
    offer();
  };

  return {
    compare(info) {
      const { mood = "", at = 0 } = info ?? {};
      if (at < mine.at) return offer();
      box.classList.remove("unsent");
      if (at > mine.at || mood !== mine.mood) keep({ mood, at });
    },
  };
}
