import { CopyButton } from "./Button";

export function Code({
  label,
  unwrapped,
  children,
}: {
  label: string;
  unwrapped?: boolean;
  children: string;
}) {
  return (
    <div className="code">
      <pre {...(unwrapped && { className: "unwrapped", tabIndex: 0 })}>{children}</pre>
      <CopyButton text={children} label={`Copy ${label}`} />
    </div>
  );
}
