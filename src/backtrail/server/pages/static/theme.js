// Loaded before the first paint, so that the page never flashes in the other theme.
{
  const root = document.documentElement;
  root.classList.add("has-script");
  if (localStorage.theme) root.dataset.theme = localStorage.theme;

  addEventListener("click", ({ target }) => {
    if (!target.closest("[data-theme-switch]")) return;
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
    localStorage.theme = root.dataset.theme === system ? "" : root.dataset.theme;
  });
}
