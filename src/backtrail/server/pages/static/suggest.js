// Suggests fields and their values in the search box. What is typed stays in the browser: the server is
// asked only for the list of fields, and for the most used values of a field from that list.
"use strict";

(() => {
  const MOST_SHOWN = 10;
  const box = document.querySelector("[data-suggest]");
  const list = document.getElementById("suggestions");
  const fetched = new Map();
  let options = [];
  let chosen = -1;
  let latest = 0;

  function load(address) {
    if (!fetched.has(address)) {
      const reply = fetch(address).then((response) => (response.ok ? response.json() : Promise.reject()));
      fetched.set(address, reply.catch(() => (fetched.delete(address), [])));
    }
    return fetched.get(address);
  }

  const quoted = (text) => (/^([^\s"'“*\\<>=!:]+|<\w+:[0-9a-f]+>)$/.test(text) ? text : `"${text.replace(/["\\]/g, "\\$&")}"`);
  const written = (name) => name.replace(/\.(.+)/, (_, member) => `.${quoted(member)}`);

  async function suggestionsFor(typed) {
    const fields = await load("/api/query_fields");
    const lower = typed.toLowerCase();
    const field = fields.find(({ name }) => lower.startsWith(`${written(name).toLowerCase()}:`));
    if (!field) {
      return fields
        .filter(({ name }) => name.toLowerCase().startsWith(lower) && !(name === lower && name.endsWith(".")))
        .map(({ name, kind, about }) => ({ text: written(name) + (name.endsWith(".") ? "" : kind === "number" ? ">" : ":"), about }));
    }
    if (field.kind === "number") return [];
    const start = `${written(field.name)}:`;
    const values = field.choices.length
      ? field.choices.map((key) => ({ key }))
      : await load(`/api/runs?${new URLSearchParams({ group_by: field.name, limit: 1000 })}`);
    const part = lower.slice(start.length).replace(/^"/, "");
    return values
      .filter(({ key }) => key !== null && key.toLowerCase().includes(part))
      .map(({ key, runs }) => ({ text: `${start}${quoted(key)} `, about: runs ? `${runs.toLocaleString("en")} ${runs > 1 ? "runs" : "run"}` : "" }));
  }

  // The term that the caret is in, without its minus. It may have an open quote.
  function typedTerm() {
    const before = box.value.slice(0, box.selectionStart);
    return before.match(/(?:"(?:\\.|[^"\\])*"?|[^\s"])*/g).at(-2)?.replace(/^-/, "") ?? "";
  }

  function show(found, index = -1) {
    [options, chosen] = [found, index];
    list.replaceChildren(
      ...found.map(({ text, about }, place) => {
        const item = Object.assign(document.createElement("li"), { id: `suggestion-${place}`, role: "option" });
        item.ariaSelected = place === chosen;
        item.append(text, Object.assign(document.createElement("span"), { className: "dim", textContent: about }));
        item.addEventListener("pointerdown", (event) => (event.preventDefault(), accept(place)));
        return item;
      }),
    );
    list.hidden = !found.length;
    if (chosen < 0) box.removeAttribute("aria-activedescendant");
    else box.setAttribute("aria-activedescendant", `suggestion-${chosen}`);
  }

  function close() {
    latest++;
    show([]);
  }

  async function update(evenIfEmpty = false) {
    const [typed, turn] = [typedTerm(), ++latest];
    const found = typed || evenIfEmpty ? await suggestionsFor(typed) : [];
    if (turn === latest) show(found.slice(0, typed ? MOST_SHOWN : undefined));
  }

  function accept(place) {
    box.setRangeText(options[place].text, box.selectionStart - typedTerm().length, box.selectionStart, "end");
    close();
    update();
  }

  box.ariaAutoComplete = "list";
  box.addEventListener("input", () => ((chosen = -1), update()));
  box.addEventListener("click", () => update(!box.value));
  box.addEventListener("blur", close);
  box.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.isComposing) return;
    if (step && !options.length) update(true);
    else if (step) show(options, (Math.max(chosen, -Math.max(step, 0)) + step + options.length) % options.length);
    else if (chosen >= 0 && (event.key === "Enter" || event.key === "Tab")) accept(chosen);
    else if (options.length && event.key === "Escape") close();
    else return;
    event.preventDefault();
    event.stopPropagation();
  });
})();
