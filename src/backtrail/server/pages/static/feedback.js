// The feedback button. LINK is what backtrail.feedback_url() gave for the answer above it:
//   <script src="https://your.server/feedback.js" data-url="LINK"></script>
// Once this is loaded, <backtrail-feedback url="LINK"></backtrail-feedback> does the same.
(() => {
  const TAG = "backtrail-feedback";
  const WORDS = {
    label: "This answer is wrong",
    prompt: "What was wrong? (optional)",
    send: "Send",
    sending: "Sending…",
    reported: "Reported. Thank you.",
    thanks: "Thank you. Your comment is with the team.",
    failed: "That did not go through. Please try again.",
  };
  const PATIENCE_MS = 10000;
  const STYLE = `
    :host { display: block; margin-block: .5em; font-size: .9em }
    form { display: flex; gap: .4em; max-width: 32em }
    input { flex: 1; min-width: 0 }
    ::placeholder { color: inherit; opacity: .7 }
    button, input { padding: .35em .8em; border: 1px solid #8888; border-radius: .5em; background: none; color: inherit; font: inherit }
    button { cursor: pointer }
    button:hover { background: #8882 }
    p { margin: 0 }
    p:not(:empty) { margin-block: .4em }
    [hidden] { display: none }`;

  const element = (name, properties, ...children) => {
    const made = Object.assign(document.createElement(name), properties);
    made.append(...children);
    return made;
  };

  class FeedbackButton extends HTMLElement {
    connectedCallback() {
      if (this.shadowRoot) return;
      const say = (word) => this.getAttribute(word) ?? WORDS[word];
      const press = element("button", { type: "button", part: "button" }, say("label"));
      const status = element("p", { role: "status" });
      const comment = element("input", { placeholder: say("prompt"), ariaLabel: say("prompt"), maxLength: 2000 });
      const form = element("form", { hidden: true }, comment, element("button", { part: "button" }, say("send")));

      const send = async (control, thanks) => {
        control.inert = true;
        status.textContent = say("sending");
        const signal = AbortSignal.timeout(PATIENCE_MS);
        const body = new URLSearchParams({ verdict: "wrong", comment: comment.value });
        const response = await fetch(this.getAttribute("url"), { method: "POST", body, credentials: "omit", signal }).catch(() => null);
        control.inert = false;
        status.textContent = say(response?.ok ? thanks : "failed");
        return (control.hidden = Boolean(response?.ok));
      };
      // The press alone is the report: most people never write a comment.
      press.addEventListener("click", async () => {
        form.hidden = !(await send(press, "reported"));
        (form.hidden ? press : comment).focus();
      });
      form.addEventListener("submit", (event) => {
        event.preventDefault();
        if (comment.value.trim()) send(form, "thanks");
        else comment.focus();
      });
      // Outside the shadow root a key seems to come from no field, so the page would take it for a shortcut.
      for (const type of ["keydown", "keypress", "keyup"]) form.addEventListener(type, (event) => event.stopPropagation());

      // A constructed sheet needs no allowance in the host page's content security policy.
      const sheet = new CSSStyleSheet();
      sheet.replaceSync(STYLE);
      this.attachShadow({ mode: "open" }).adoptedStyleSheets = [sheet];
      this.shadowRoot.append(press, status, form);
    }
  }

  if (!customElements.get(TAG)) customElements.define(TAG, FeedbackButton);
  const script = document.currentScript;
  if (script?.dataset.url) {
    const button = document.createElement(TAG);
    for (const [name, value] of Object.entries(script.dataset)) button.setAttribute(name, value);
    script.after(button);
  }
})();
