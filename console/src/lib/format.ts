/** Figures and names as the console shows them. */

export const NONE = "–";

const whole = new Intl.NumberFormat("en");
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const money = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 4 });
const clock = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });
const calendar = new Intl.DateTimeFormat("en", { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });

type Figure = number | null | undefined;

function orNone(format: (value: number) => string) {
  return (value: Figure) => (value == null ? NONE : format(value));
}

export const count = orNone(whole.format);
export const compact = orNone((value) => short.format(Math.round(value * 100) / 100));
export const amount = orNone(money.format);
export const percent = orNone((share) => `${Math.round(share * 1000) / 10}%`);

export const duration = orNone((seconds) => {
  if (seconds < 0.9995) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 120) return `${Number(seconds.toPrecision(3))} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} days`;
});

export const bytes = orNone((size) => {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, size)) / 10));
  return `${Number((size / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

export const timeOfDay = (unixSeconds: number) => clock.format(unixSeconds * 1000);

/** The time of day for today, and otherwise with its date. */
export const moment = orNone((unixSeconds) => {
  const date = new Date(unixSeconds * 1000);
  if (Number.isNaN(date.getTime())) return NONE;
  return (date.toDateString() === new Date().toDateString() ? clock : calendar).format(date);
});

export function plural(number: number, one: string, many = `${one}s`): string {
  return `${count(number)} ${number === 1 ? one : many}`;
}

/** Such as "3 of 10 keys", or "10 keys" if that is all of them. */
export function someOf(some: number, all: number, one: string): string {
  return some === all ? plural(all, one) : `${count(some)} of ${plural(all, one)}`;
}

/** Spells out control and format characters, which could hide or reorder the text around them. */
export function visible(text: string): string {
  return text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (character) => {
    return `\\u{${character.codePointAt(0)?.toString(16)}}`;
  });
}

export function sum<T>(items: readonly T[], value: (item: T) => number): number {
  return items.reduce((total, item) => total + value(item), 0);
}
