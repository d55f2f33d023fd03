/** Reading what was typed into a form. */

export function textOf(form: FormData, name: string): string {
  return String(form.get(name) ?? "").trim();
}

export function numberOf(form: FormData, name: string): number | null {
  return textOf(form, name) ? Number(form.get(name)) : null;
}

/** A list that was typed with one item on each line. */
export function linesOf(form: FormData, name: string): string[] {
  return textOf(form, name)
    .split("\n")
    .map((item) => item.trim())
    .filter(Boolean);
}

/** The fields that the user changed. An edit sends no others, which someone else may have changed meanwhile. */
export function changes<T extends object>(before: T, after: T): Partial<T> {
  const changed = Object.entries(after).filter(
    ([name, value]) => JSON.stringify(value) !== JSON.stringify(before[name as keyof T]),
  );
  return Object.fromEntries(changed) as Partial<T>;
}
