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
