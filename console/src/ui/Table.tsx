import { ArrowDown, ArrowUp, ChevronLeft, ChevronRight } from "lucide-react";
import { type ReactNode, useState } from "react";
import { count } from "../lib/format";
import { Button } from "./Button";

export interface Column<T> {
  title: string;
  cell: (row: T) => ReactNode;
  /** Makes the column sortable. */
  order?: (row: T) => string | number;
  kind?: "number" | "actions";
  /** Left out on a narrow screen. */
  minor?: boolean;
}

interface Props<T> {
  label: string;
  rows: readonly T[];
  rowKey: (row: T, index: number) => string;
  /** The first one names its row. */
  columns: (Column<T> | false)[];
  empty: ReactNode;
  pageSize?: number;
}

type Sorting = { title: string; descending: boolean };

const collator = new Intl.Collator("en", { numeric: true });

export function sorted<T>(rows: readonly T[], order: (row: T) => string | number, descending = false): T[] {
  return rows.toSorted((first, second) => {
    const [a, b] = descending ? [order(second), order(first)] : [order(first), order(second)];
    return typeof a === "number" && typeof b === "number" ? a - b : collator.compare(`${a}`, `${b}`);
  });
}

/** Draws one page of its rows, so a long list costs no more than a short one. */
export function Table<T>({ label, rows, rowKey, columns: all, empty, pageSize = 25 }: Props<T>) {
  const [sorting, setSorting] = useState<Sorting>();
  const [wantedPage, setPage] = useState(0);
  if (!rows.length) return empty;

  const columns = all.filter((column) => column !== false);
  const order = columns.find((column) => column.title === sorting?.title)?.order;
  const lastPage = Math.ceil(rows.length / pageSize) - 1;
  const page = Math.min(wantedPage, lastPage);
  const start = page * pageSize;
  const shown = (order ? sorted(rows, order, sorting?.descending) : rows).slice(start, start + pageSize);

  function sortBy({ title, kind }: Column<T>) {
    setSorting({ title, descending: sorting?.title === title ? !sorting.descending : kind === "number" });
    setPage(0);
  }

  return (
    <>
      {/* biome-ignore lint/a11y/noNoninteractiveTabindex: a keyboard must be able to scroll it */}
      <section className="table-scroll" tabIndex={0} aria-label={`${label} table`}>
        <table className="table" aria-label={label}>
          <thead>
            <tr>
              {columns.map((column) => (
                <Heading key={column.title} column={column} sorting={sorting} onSort={() => sortBy(column)} />
              ))}
            </tr>
          </thead>
          <tbody>
            {shown.map((row, index) => (
              <tr key={rowKey(row, start + index)}>
                {columns.map((column, place) => {
                  const Cell = place ? "td" : "th";
                  return (
                    <Cell key={column.title} scope={place ? undefined : "row"} className={classOf(column)}>
                      {column.cell(row)}
                    </Cell>
                  );
                })}
              </tr>
            ))}
          </tbody>
        </table>
      </section>
      {lastPage > 0 && (
        <nav className="pager" aria-label={`Pages of ${label}`}>
          <span className="muted" aria-live="polite">
            {count(start + 1)}–{count(start + shown.length)} of {count(rows.length)}
          </span>
          <Button
            icon={ChevronLeft}
            aria-label="Previous page"
            busy={!page}
            onClick={() => setPage(page - 1)}
          />
          <Button
            icon={ChevronRight}
            aria-label="Next page"
            busy={page === lastPage}
            onClick={() => setPage(page + 1)}
          />
        </nav>
      )}
    </>
  );
}

function Heading<T>({
  column,
  sorting,
  onSort,
}: {
  column: Column<T>;
  sorting?: Sorting;
  onSort: () => void;
}) {
  const direction =
    sorting?.title === column.title ? (sorting.descending ? "descending" : "ascending") : undefined;
  const Arrow = direction === "descending" ? ArrowDown : ArrowUp;
  return (
    <th scope="col" className={classOf(column)} aria-sort={direction}>
      {column.order ? (
        <button type="button" onClick={onSort}>
          {column.title}
          {direction && <Arrow aria-hidden />}
        </button>
      ) : (
        <span className={column.kind === "actions" ? "sr-only" : undefined}>{column.title}</span>
      )}
    </th>
  );
}

function classOf<T>({ kind, minor }: Column<T>): string {
  return `${kind ?? ""} ${minor ? "minor" : ""}`;
}

/** A sortable column of figures. */
export function numberColumn<T>(
  title: string,
  value: (row: T) => number | null | undefined,
  { format = count, minor = false } = {},
): Column<T> {
  return {
    title,
    kind: "number",
    minor,
    order: (row) => value(row) ?? -1,
    cell: (row) => format(value(row)),
  };
}
