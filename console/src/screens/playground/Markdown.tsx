/** A model's Markdown. Raw HTML shows as text, no image is loaded, and only web and mail links work. */

import type { Element, ElementContent, Parents, Root } from "hast";
import { createContext, memo, type ReactNode, use, useEffect, useRef, useState } from "react";
import ReactMarkdown, { type Components } from "react-markdown";
import remarkGfm from "remark-gfm";
import { ErrorBoundary } from "../../ui/States";

/** Something to show at an index of the source text. */
export interface Mark {
  index: number;
  element: ReactNode;
}

const CHARACTERS_PER_MS = 50;

const Marks = createContext<Mark[]>([]);

function Link({ href, children }: { href?: string; children: ReactNode }) {
  if (!href) return children;
  return (
    <a href={href} title={href} target="_blank" rel="noreferrer">
      {children}
    </a>
  );
}

const COMPONENTS: Components = {
  a: ({ href, children }) => <Link href={href}>{children}</Link>,
  img: ({ src, alt }) => <Link href={src}>[image{alt && `: ${alt}`}]</Link>,
  input: ({ checked }) => (checked ? "☑" : "☐"),
  // The page's own headings stay the only ones.
  ...Object.fromEntries(
    ["h1", "h2", "h3", "h4", "h5", "h6"].map((tag) => [
      tag,
      ({ children }: { children: ReactNode }) => <p className={`heading ${tag}`}>{children}</p>,
    ]),
  ),
  // Markdown itself makes no `slot`, so each is one of `insertMarks`.
  slot: function Slot({ name }) {
    return use(Marks)[Number(name)]?.element;
  },
};

function safeUrl(url: string): string {
  return /^(https?:\/\/|mailto:)/i.test(url) ? url : "";
}

/** Parsing a long answer at every token would hold up the page, so the longer it is the less often it changes. */
function useThrottled(text: string): string {
  const [shown, setShown] = useState(text);
  const due = useRef(0);
  useEffect(() => {
    const timer = setTimeout(() => {
      due.current = performance.now() + text.length / CHARACTERS_PER_MS;
      setShown(text);
    }, due.current - performance.now());
    return () => clearTimeout(timer);
  }, [text]);
  return shown;
}

export function Markdown({ text, marks, growing }: { text: string; marks: Mark[]; growing: boolean }) {
  const throttled = useThrottled(text);
  const source = growing ? throttled : text;
  return (
    <div className="markdown">
      <ErrorBoundary fallback={() => <pre>{text}</pre>}>
        <Marks value={marks}>
          <Parsed source={source} indexes={marks.map(({ index }) => index).join()} />
        </Marks>
      </ErrorBoundary>
    </div>
  );
}

const Parsed = memo(({ source, indexes }: { source: string; indexes: string }) => (
  <ReactMarkdown
    remarkPlugins={[remarkGfm]}
    rehypePlugins={[
      () => (tree: Root) => insertMarks(tree, source, indexes ? indexes.split(",").map(Number) : []),
    ]}
    components={COMPONENTS}
    urlTransform={safeUrl}
  >
    {source}
  </ReactMarkdown>
));

/** Splits the parsed text at each index. A mark put into the source could break the syntax around it. */
function insertMarks(tree: Root, source: string, indexes: number[]): void {
  let next = 0;
  let read = 0;
  const slot = (): Element => ({
    type: "element",
    tagName: "slot",
    properties: { name: `${next++}` },
    children: [],
  });

  function split(text: string, start: number): ElementContent[] {
    const at = Math.max(0, (indexes[next] ?? Infinity) - start);
    if (at > text.length) return [{ type: "text", value: text }];
    return [{ type: "text", value: text.slice(0, at) }, slot(), ...split(text.slice(at), start + at)];
  }

  function visit(parent: Parents) {
    parent.children = (parent.children as ElementContent[]).flatMap((node) => {
      read = Math.max(read, node.position?.start.offset ?? 0);
      if (node.type === "element") visit(node);
      if (node.type === "element" || !node.value.trim()) return [node];
      // The text of a code block has no position, and begins on the line after its fence.
      if (!node.position) return split(node.value, source.indexOf("\n", read) + 1);
      // That of inline code has the position of its first backtick.
      return split(node.value, read + Math.max(0, source.slice(read).search(/[^`]/)));
    });
  }

  if (indexes.length) visit(tree);
  while (next < indexes.length) tree.children.push(slot());
}
