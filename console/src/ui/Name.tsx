import { NONE, visible } from "../lib/format";

/** Text that someone else chose. It cannot change the direction of what is around it. */
export function Name({ children }: { children: string | null | undefined }) {
  return children ? <bdi className="name">{visible(children)}</bdi> : <span className="muted">{NONE}</span>;
}

/** The first few names as tags, and how many more there are. */
export function Names({ names, most = 3 }: { names: readonly string[]; most?: number }) {
  if (!names.length) return <span className="muted">{NONE}</span>;
  return (
    <span className="tags">
      {[...new Set(names)].slice(0, most).map((name) => (
        <span className="tag" key={name}>
          <Name>{name}</Name>
        </span>
      ))}
      {names.length > most && <span className="muted">+{names.length - most} more</span>}
    </span>
  );
}

/** A sentence that may quote such text. In a table it wraps, where a name would not. */
export function Prose({ children }: { children: string }) {
  return <bdi className="prose">{visible(children)}</bdi>;
}
