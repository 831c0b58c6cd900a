// Keys, live lists, and choosing a span without a reload. Every page works without this.
"use strict";

const LIVE_MS = 2500;
const LIVE_TIMEOUT_MS = 15000;
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

async function fetchPage(address, signal) {
  const response = await fetch(address, { signal });
  if (!response.ok) throw Object.assign(new Error(response.statusText), { status: response.status });
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// Choosing a span

let choosing = new AbortController();

async function chooseSpan(link, remember = "pushState") {
  const row = document.getElementById(link.hash.slice(1));
  if (!row) return location.assign(link.href);
  one("[data-row][aria-current]")?.removeAttribute("aria-current");
  row.setAttribute("aria-current", "true");
  row.scrollIntoView({ block: "nearest" });
  history[remember](null, "", link.href);
  choosing.abort();
  choosing = new AbortController();
  try {
    const page = await fetchPage(`${link.pathname}/pane${link.search}`, choosing.signal);
    for (const part of ["#pane", ".tabs"]) one(part).replaceWith(one(part, page));
    if (getComputedStyle(one("#pane")).position !== "sticky") one("#pane").scrollIntoView();
  } catch (error) {
    if (error.name !== "AbortError") location.reload();
  }
}

if (new URLSearchParams(location.search).has("span") && !location.hash) {
  one("[data-row][aria-current]")?.scrollIntoView({ block: "nearest" });
}

addEventListener("popstate", () => {
  const span = new URLSearchParams(location.search).get("span") ?? one("#spans")?.dataset.first;
  if (one("#pane") && one("#pane").dataset.id !== span) location.reload();
});

// Whole values

async function openValue(form) {
  const [place, button] = [form.closest(".openable"), one("button", form)];
  button.disabled = true;
  let page;
  try {
    const response = await fetch(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    button.textContent = "The server does not answer. Try again";
  }
  button.disabled = false;
  if (!page) return;
  const answer = one("#opened, #refused", page);
  if (!answer) return form.submit(); // shows why, such as that the sign-in has ended
  one(":scope > .notice", place)?.remove();
  if (answer.id === "opened") place.replaceChildren(answer);
  else place.append(answer);
  answer.removeAttribute("id");
  one("button", answer)?.focus({ preventScroll: true });
}

addEventListener("submit", (event) => {
  if (!event.target.matches(".openable .opener")) return;
  event.preventDefault();
  openValue(event.target);
});

// Clicks

function openTriage() {
  one("#triage").closest("details")?.setAttribute("open", "");
  one("#triage select").focus();
}

function blame({ dataset }) {
  const spans = one("#triage [name=span]");
  if (![...spans.options].some((option) => option.value === dataset.blame)) spans.prepend(new Option(dataset.name, dataset.blame));
  spans.value = dataset.blame;
  isTriaging = true;
  openTriage();
}

let isTriaging = false;
one("#triage")?.addEventListener("input", ({ currentTarget: form }) => {
  isTriaging = true;
  form.elements.cause.setCustomValidity("");
});
one("#triage")?.addEventListener("submit", (event) => {
  const { cause, own_cause: own } = event.target.elements;
  if (cause.value || own.value.trim()) return;
  event.preventDefault();
  cause.setCustomValidity("Choose a cause, or type your own.");
  cause.reportValidity();
});

async function copy(button) {
  const text = button.previousElementSibling;
  getSelection().selectAllChildren(text);
  if (!navigator.clipboard) return; // plain HTTP has none, and the text is selected
  await navigator.clipboard.writeText(text.textContent);
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

addEventListener("click", (event) => {
  const { target } = event;
  if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  if (target.matches("[data-copy]")) return copy(target);
  const link = target.closest("a");
  if (link?.matches("[data-span], .source") && link.pathname === one("#pane")?.dataset.path) {
    event.preventDefault();
    chooseSpan(link);
  } else if (link?.matches("[data-blame]")) {
    event.preventDefault();
    blame(link);
  } else if (link?.getAttribute("href") === "#triage") {
    event.preventDefault();
    openTriage();
  } else if (!link && !target.closest("button, .opened") && getSelection().isCollapsed) {
    target.closest("[data-row]")?.querySelector("[data-open]")?.click();
  }
});

// Arrow keys change a closed select at each press, so only a pointer's choice submits at once.
let typing = false;
addEventListener("pointerdown", () => (typing = false));
addEventListener("change", ({ target }) => {
  if (!typing && target.matches("[data-submit]")) target.form.requestSubmit();
});

// Going back shows the earlier results, so the filters must show what they were then.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) for (const field of all("[data-submit]")) field.form.reset();
});

// Keys

function move(step) {
  const rows = all("[data-row]");
  const here = rows.indexOf(one("[data-row][aria-current]") ?? document.activeElement.closest("[data-row]"));
  const row = rows[here + step];
  if (!row) return;
  const link = one("[data-open]", row);
  (link ?? row).focus();
  if (link?.matches("[data-span]")) chooseSpan(link, "replaceState");
}

addEventListener("keydown", (event) => {
  typing = true;
  if (event.key === "Escape") return document.activeElement.blur();
  // AltGr, which many layouts need for brackets, counts as both Ctrl and Alt.
  if (event.metaKey || event.ctrlKey !== event.altKey || event.composedPath()[0].matches("input, select, textarea")) return;
  const control = all("[data-key]").find((each) => each.dataset.key === event.key);
  if (event.key === "j" || event.key === "k") move(event.key === "j" ? 1 : -1);
  else if (control?.matches("input")) control.focus();
  else if (control) control.click();
  else return;
  event.preventDefault();
});

// Live lists

const served = new Map(all("[data-part]").map((part) => [part.id, part.innerHTML]));

function renew(part, fresh) {
  if (!fresh || served.get(part.id) === fresh.innerHTML) return;
  served.set(part.id, fresh.innerHTML);
  const focused = part.contains(document.activeElement) && document.activeElement.closest("[data-row]")?.id;
  for (const row of all("tr[data-row]", fresh)) row.classList.toggle("new", !document.getElementById(row.id));
  part.replaceWith(fresh);
  if (focused) document.getElementById(focused)?.querySelector("[data-open]").focus({ preventScroll: true });
}

function showLiveState(state) {
  const label = one("#live");
  if (!label || label.textContent === state) return;
  label.textContent = state;
  label.classList.toggle("running", state === "live");
}

async function fetchLive(address) {
  try {
    const page = await fetchPage(address, AbortSignal.timeout(LIVE_TIMEOUT_MS));
    showLiveState("live");
    return page;
  } catch ({ status }) {
    showLiveState(status === 401 || status === 403 ? "signed out: reload to sign in" : "not updating: the server does not answer");
    return null;
  }
}

// A reload would cancel a link that is still loading. A download also leaves, so this does not last.
let leftAt = 0;
addEventListener("beforeunload", () => (leftAt = Date.now()));

async function followLive() {
  const address = location.href;
  const page = document.hidden ? null : await fetchLive(address);
  const isLeaving = Date.now() - leftAt < LIVE_TIMEOUT_MS;
  if (page && !isLeaving && address === location.href && getSelection().isCollapsed) {
    if (all("[data-part]", page).length !== served.size && !isTriaging) return location.reload();
    for (const part of all("[data-part]")) renew(part, page.getElementById(part.id));
    if (!one("[data-live]", page)) return;
  }
  setTimeout(followLive, LIVE_MS);
}

if (one("[data-live]")) setTimeout(followLive, LIVE_MS);
