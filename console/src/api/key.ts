import { createStore } from "../lib/store";

const ITEM = "fabric.key";

/** The API key that is signed in. It stays in this tab, and is sent only as a header. */
export const apiKey = createStore(sessionStorage.getItem(ITEM));

apiKey.subscribe(() => {
  const key = apiKey.get();
  if (key) sessionStorage.setItem(ITEM, key);
  else sessionStorage.removeItem(ITEM);
});
