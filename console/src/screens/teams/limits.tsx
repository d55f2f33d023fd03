/** The limits that a key and a tenant both have. */

import type { ReactNode } from "react";
import type { Schemas } from "../../api/client";
import { linesOf, numberOf } from "../../lib/form";
import { bytes, compact, count, duration, NONE } from "../../lib/format";
import { Input, TextArea } from "../../ui/Fields";
import { Names } from "../../ui/Name";
import { Bar } from "../../ui/Status";

export type Limits = Partial<Omit<Schemas["Tenant"], "weight">>;
type Spent = Schemas["Spent"] | null | undefined;

const PERIODS = ["minute", "day", "month"] as const;
const NEARLY_SPENT = 0.8;

const OTHER_LIMITS = [
  {
    name: "requests_per_minute",
    label: "Requests a minute",
    say: (n: number) => `${compact(n)} requests a minute`,
  },
  { name: "max_jobs", label: "Jobs at once", say: (n: number) => `${count(n)} jobs at once` },
  { name: "max_priority", label: "Highest priority", say: (n: number) => `priority up to ${n}` },
  { name: "max_bytes", label: "Bytes held", say: (n: number) => `${bytes(n)} held` },
  { name: "max_timeout", label: "Longest timeout, s", say: (n: number) => `timeout up to ${duration(n)}` },
  { name: "max_keep", label: "Longest keep, s", say: (n: number) => `keep up to ${duration(n)}` },
] as const;

export function readLimits(form: FormData): Limits {
  const names = [...PERIODS.map((period) => `tokens_per_${period}`), ...OTHER_LIMITS.map(({ name }) => name)];
  return {
    models: linesOf(form, "models"),
    ...Object.fromEntries(names.map((name) => [name, numberOf(form, name)])),
  };
}

/** Its children are more fields for the part that starts folded. */
export function LimitFields({ limits = {}, children }: { limits?: Limits; children?: ReactNode }) {
  const field = (name: Exclude<keyof Limits, "models">, label: string) => (
    <Input
      key={name}
      label={label}
      name={name}
      type="number"
      step="any"
      placeholder="No limit"
      defaultValue={limits[name] ?? ""}
    />
  );
  return (
    <>
      <div className="fields">
        {PERIODS.map((period) => field(`tokens_per_${period}`, `Tokens a ${period}`))}
      </div>
      <details className="more">
        <summary>More limits</summary>
        <div className="stack">
          <div className="fields">{OTHER_LIMITS.map(({ name, label }) => field(name, label))}</div>
          <div className="fields">
            <TextArea
              label="Allowed models"
              hint="One on each line."
              name="models"
              placeholder="All"
              defaultValue={limits.models?.join("\n")}
            />
            {children}
          </div>
        </div>
      </details>
    </>
  );
}

export function budgetsOf(limits: Limits | null | undefined, spent: Spent) {
  return PERIODS.flatMap((period) => {
    const most = limits?.[`tokens_per_${period}`];
    const used = spent?.[period] ?? 0;
    return most ? [{ period, most, used, share: used / most }] : [];
  });
}

/** For sorting: how much of its fullest budget is spent. */
export function fullestBudget(owner: Limits & { spent: Spent }): number {
  return Math.max(-1, ...budgetsOf(owner, owner.spent).map(({ share }) => share));
}

export function Budgets({ limits, spent }: { limits: Limits | null | undefined; spent: Spent }) {
  const budgets = budgetsOf(limits, spent);
  if (!budgets.length) return <span className="muted">{NONE}</span>;
  return budgets.map(({ period, most, used, share }) => (
    <div key={period}>
      <Bar share={share} tone={share >= 1 ? "bad" : share >= NEARLY_SPENT ? "warn" : "info"}>
        {compact(used)}{" "}
        <span className="muted">
          of {compact(most)} a {period}
        </span>
      </Bar>
    </div>
  ));
}

export function OtherLimits({ limits, most = 3 }: { limits: Limits; most?: number }) {
  const numbers = OTHER_LIMITS.flatMap(({ name, say }) => (limits[name] == null ? [] : [say(limits[name])]));
  const models = limits.models?.length ? [`only ${limits.models.join(", ")}`] : [];
  return <Names names={[...models, ...numbers]} most={most} />;
}
