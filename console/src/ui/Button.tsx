import { Check, Copy, type LucideIcon } from "lucide-react";
import { type ComponentProps, useState } from "react";
import { notify } from "./Toasts";

interface Props extends ComponentProps<"button"> {
  variant?: "primary" | "danger" | "quiet";
  icon?: LucideIcon;
  /** Ignores clicks, but unlike `disabled` keeps the focus. */
  busy?: boolean;
}

export function Button({ variant, icon: Icon, busy, children, onClick, ...rest }: Props) {
  return (
    <button
      type="button"
      {...rest}
      className={`button ${variant ?? ""} ${children ? "" : "icon-only"}`}
      aria-disabled={busy || undefined}
      onClick={busy ? (event) => event.preventDefault() : onClick}
    >
      {Icon && <Icon aria-hidden />}
      {children}
    </button>
  );
}

export function CopyButton({ text, label }: { text: string; label: string }) {
  const [copied, setCopied] = useState(false);

  async function copy() {
    try {
      await navigator.clipboard.writeText(text);
      setCopied(true);
    } catch {
      notify("The browser allows no copying here. Select the text and copy it by hand.", "error");
    }
  }

  return (
    <Button
      variant="quiet"
      icon={copied ? Check : Copy}
      aria-label={copied ? "Copied" : label}
      title={label}
      onClick={copy}
      onBlur={() => setCopied(false)}
    />
  );
}
