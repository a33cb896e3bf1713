// Every page works without this. It keeps parts of a page live, loads slow parts, and keeps what was typed in a form
// that is refused. All markup comes from the server's own pages.

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const nap = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function load(url, options) {
  const response = await fetch(url, { headers: { "x-onceward-script": "1" }, ...options });
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

const ages = new Intl.RelativeTimeFormat("en", { numeric: "auto" });
const UNITS = Object.entries({ day: 864e5, hour: 36e5, minute: 6e4 });

function enliven() {
  for (const time of all("time")) {
    const at = new Date(time.dateTime);
    const [unit, ms] = UNITS.find(([, ms]) => Math.abs(at - Date.now()) >= ms) ?? [];
    const age = unit ? ages.format(Math.trunc((at - Date.now()) / ms), unit) : at > Date.now() ? "soon" : "just now";
    if (time.textContent !== age) Object.assign(time, { textContent: age, title: at.toLocaleString() });
  }
  // The second half of a double click must not land on the card that has just taken another's place.
  for (const button of all(".wait button:not([data-seen])")) {
    button.dataset.seen = button.disabled = true;
    setTimeout(() => (button.disabled = false), 800);
  }
  for (const link of all("a.later:not([aria-busy])")) fill(link);
}

async function fill(link) {
  link.ariaBusy = "true";
  const part = await load(link.href).then(
    (page) => page.getElementById("part"),
    () => nap(3000).then(() => link.removeAttribute("aria-busy")),
  );
  if (part) link.replaceWith(...part.childNodes);
  enliven();
}

// What the server last sent for each live part, which is not what the page holds once it has been used.
const sent = new Map(all("[data-live]").map((part) => [part.id, part.innerHTML]));

function update(part, fresh) {
  if (!fresh || fresh.innerHTML === sent.get(part.id)) return;
  if (part.dataset.live === "gently" && part.querySelector("form")) {
    // A button must not turn into another run's under somebody's hand.
    if (document.querySelector(".stale")) return;
    const words = { className: "stale", href: location.pathname + location.search, textContent: "There is news. Reload" };
    return document.body.append(Object.assign(document.createElement("a"), words));
  }
  if (part.querySelector(":focus-visible, form:hover, .menu[open]") || getSelection().containsNode(part, true) && String(getSelection())) return;
  const open = all("details[id][open]", part).map((it) => it.id);
  sent.set(part.id, fresh.innerHTML);
  part.replaceChildren(...fresh.childNodes);
  for (const id of open) document.getElementById(id)?.setAttribute("open", "");
}

async function follow() {
  for (let pause = 2000; sent.size > 0; ) {
    await nap(pause);
    if (document.hidden) continue;
    const began = Date.now();
    const page = await load(location.href).catch(() => undefined);
    for (const part of all("[data-live]")) update(part, page?.getElementById(part.id));
    enliven();
    pause = Math.max(2000, 10 * (Date.now() - began));
  }
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.matches(".act")) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  const body = new URLSearchParams(new FormData(form, event.submitter));
  form.ariaBusy = "true";
  try {
    const response = await fetch("/ui/act", { method: "POST", body, headers: { "x-onceward-script": "1" } });
    if (response.redirected) return response.url === location.href.split("#")[0] ? location.reload() : location.assign(response.url);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    form.lastElementChild.textContent = page.getElementById("problem").textContent;
  } catch {
    form.lastElementChild.textContent = "The server did not answer. Reload to see whether this was done.";
  }
  form.ariaBusy = null;
});

const scrubber = document.querySelector(".scrubber");
scrubber?.addEventListener("input", async () => {
  if (scrubber.ariaBusy) return;
  scrubber.ariaBusy = "true";
  try {
    for (let shown; shown !== scrubber.at.value; ) {
      shown = scrubber.at.value;
      const url = `?${new URLSearchParams(new FormData(scrubber))}`;
      document.getElementById("moment").replaceWith((await load(url)).getElementById("moment") ?? location.assign(url));
      history.replaceState(null, "", url);
      enliven();
    }
  } finally {
    scrubber.ariaBusy = null;
  }
});

enliven();
follow();
