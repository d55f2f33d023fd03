/**
 * When the focused control in `main` is removed, as with its row, the browser drops the focus. This gives it
 * to the table that the control was in, or else to `main`. Returns a function that stops that.
 */
export function keepFocusIn(main: HTMLElement): () => void {
  let control: Element | undefined;
  let table: HTMLElement | null;

  function remember({ target }: FocusEvent) {
    control = target as Element;
    table = control.closest(".table-scroll");
  }

  function restore() {
    if (control?.isConnected || document.activeElement !== document.body) return;
    (table?.isConnected ? table : main).focus({ preventScroll: true });
  }

  // It waits a frame, in which a menu or a dialog that closes gives the focus back by itself.
  const observer = new MutationObserver(() => {
    if (control && !control.isConnected) requestAnimationFrame(restore);
  });
  observer.observe(document.body, { childList: true, subtree: true });
  main.addEventListener("focusin", remember);
  return () => {
    observer.disconnect();
    main.removeEventListener("focusin", remember);
  };
}
