import { createStore } from "../lib/store";

const ITEM = "fabric.theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

/** "light", "dark", or "system" to follow the browser. */
export const theme = createStore(localStorage.getItem(ITEM) ?? "system");

function apply() {
  const system = systemIsDark.matches ? "dark" : "light";
  document.documentElement.dataset.theme = theme.get() === "system" ? system : theme.get();
}

apply();
theme.subscribe(apply);
theme.subscribe(() => localStorage.setItem(ITEM, theme.get()));
systemIsDark.addEventListener("change", () => theme.set(theme.get()));
