/** Labelled form controls. They are the browser's own, so they work with any keyboard or screen reader. */

import { Search } from "lucide-react";
import { type ComponentProps, type ReactNode, useId, useState } from "react";
import { useParam } from "../lib/address";
import { visible } from "../lib/format";

interface Labelled {
  label: string;
  hint?: ReactNode;
}

type Control = (props: { id: string; "aria-describedby"?: string }) => ReactNode;

function Field({ label, hint, children }: Labelled & { children: Control }) {
  const id = useId();
  return (
    <div className="field">
      <label htmlFor={id}>{label}</label>
      {children({ id, "aria-describedby": hint ? `${id}-hint` : undefined })}
      {hint && <small id={`${id}-hint`}>{hint}</small>}
    </div>
  );
}

export function Input({ label, hint, ...rest }: Labelled & ComponentProps<"input">) {
  return (
    <Field label={label} hint={hint}>
      {(props) => <input autoComplete="off" spellCheck={false} {...props} {...rest} />}
    </Field>
  );
}

export function TextArea({ label, hint, ...rest }: Labelled & ComponentProps<"textarea">) {
  return (
    <Field label={label} hint={hint}>
      {(props) => <textarea {...props} {...rest} />}
    </Field>
  );
}

/** An option is its value, or its value and its label. */
export type Option = string | readonly [string, string];

export function Select({
  label,
  hint,
  options,
  ...rest
}: Labelled & ComponentProps<"select"> & { options: readonly Option[] }) {
  return (
    <Field label={label} hint={hint}>
      {(props) => (
        <select {...props} {...rest}>
          {options.map((option) => {
            const [value, text] = typeof option === "string" ? [option, option] : option;
            return (
              <option key={value} value={value}>
                {visible(text)}
              </option>
            );
          })}
        </select>
      )}
    </Field>
  );
}

export function Checkbox({ label, hint, ...rest }: Labelled & ComponentProps<"input">) {
  return (
    <div className="checkbox">
      <Field label={label} hint={hint}>
        {(props) => <input type="checkbox" {...props} {...rest} />}
      </Field>
    </div>
  );
}

interface Choice {
  label: string;
  value: string;
  onChange: (value: string) => void;
}

export function Filter({ label, value, onChange }: Choice) {
  return (
    <span className="filter">
      <Search aria-hidden />
      <input
        type="search"
        aria-label={label}
        placeholder={label}
        value={value}
        onChange={(event) => onChange(event.target.value)}
      />
    </span>
  );
}

/** Whether any of the texts holds what was typed into a `Filter`. */
export function matches(filter: string, ...texts: readonly string[]): boolean {
  const wanted = filter.trim().toLowerCase();
  return texts.some((text) => text.toLowerCase().includes(wanted));
}

export function Segments({
  label,
  value,
  onChange,
  options,
}: Choice & { options: readonly (readonly [string, string])[] }) {
  const name = useId();
  return (
    <fieldset className="segments" aria-label={label}>
      {options.map(([option, text]) => (
        <label key={option}>
          <input type="radio" name={name} checked={option === value} onChange={() => onChange(option)} />
          {text}
        </label>
      ))}
    </fieldset>
  );
}

/** An exact name to search by. It goes into the address on Enter or on leaving, and not at each letter. */
export function ParamInput({ label, param }: { label: string; param: string }) {
  const [value, setValue] = useParam(param);
  const [typed, setTyped] = useState<string>();

  function commit() {
    setValue((typed ?? value).trim());
    setTyped(undefined);
  }

  return (
    <Input
      label={label}
      placeholder="Any"
      enterKeyHint="search"
      value={typed ?? value}
      onChange={(event) => setTyped(event.target.value)}
      onBlur={commit}
      onKeyDown={(event) => event.key === "Enter" && commit()}
    />
  );
}
