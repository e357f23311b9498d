// Replaces only <main>, so that the search box keeps its text and its focus.
async function refresh() {
  const lost = document.getElementById("lost");
  try {
    if (!document.hidden && getSelection().type !== "Range") {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(10_000) });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      document.querySelector("main").replaceChildren(...page.querySelector("main").childNodes);
      lost.hidden = true;
    }
  } catch {
    lost.hidden = false;
  }
  setTimeout(refresh, 2000);
}

setTimeout(refresh, 2000);
