import "uplot/dist/uPlot.min.css";
import { useEffect, useRef, useState } from "react";
import uPlot from "uplot";
import { timeOfDay } from "../lib/format";
import { theme } from "../lib/theme";

export interface Series {
  label: string;
  /** The name of a variable in the style sheet. */
  color?: string;
  values: (number | null)[];
}

interface Props {
  label: string;
  /** Unix seconds. */
  times: number[];
  series: Series[];
  format: (value: number | null) => string;
  /** Draws a bar for each UTC day, in place of a line. */
  daily?: boolean;
  height: number;
}

const DAY = 86_400;
const dayFormat = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" });
const dayOf = (time: number) => dayFormat.format(time * 1000);

/** Figures over time. Pointing at it shows the values of that moment. */
export default function Chart({ label, times, series, format, daily = false, height }: Props) {
  const box = useRef<HTMLDivElement>(null);
  const [plot, setPlot] = useState<uPlot>();
  const [pointed, setPointed] = useState<number | null>(null);
  // As one string, so that the plot is made again only when they change.
  const colors = series.map(({ color }, index) => color ?? `--series-${index + 1}`).join();

  useEffect(() => {
    const element = box.current as HTMLDivElement;
    const options = {
      ...look(element, colors.split(","), format, daily),
      width: element.clientWidth,
      height,
    };
    const empty = [[], ...colors.split(",").map(() => [])] as uPlot.AlignedData;
    const hooks = { setCursor: [(self: uPlot) => setPointed(self.cursor.idx ?? null)] };
    const made = new uPlot({ ...options, hooks }, empty, element);
    setPlot(made);

    const resizes = new ResizeObserver(() => made.setSize({ width: element.clientWidth, height }));
    resizes.observe(element);
    const unsubscribe = theme.subscribe(() => made.redraw(false));
    return () => {
      unsubscribe();
      resizes.disconnect();
      made.destroy();
    };
  }, [colors, format, daily, height]);

  useEffect(() => plot?.setData([times, ...series.map(({ values }) => values)]), [plot, times, series]);

  const time = pointed === null ? undefined : times[pointed];
  return (
    <div className="chart" role="img" aria-label={label}>
      <div ref={box} style={{ height }} />
      {pointed !== null && time !== undefined && (
        <div className="chart-values">
          <span className="muted">{daily ? dayOf(time) : timeOfDay(time)}</span>
          {series.map(({ label, values }) => (
            <span key={label}>
              {label} <strong>{format(values[pointed] ?? null)}</strong>
            </span>
          ))}
        </div>
      )}
    </div>
  );
}

function look(element: HTMLElement, colors: string[], format: Props["format"], daily: boolean) {
  // A canvas cannot use a style sheet's variables, so each color is looked up as it is drawn.
  const color =
    (name: string, alpha = "") =>
    () =>
      getComputedStyle(element).getPropertyValue(name).trim() + alpha;
  const axis = {
    stroke: color("--muted"),
    font: '11px "Inter Variable", sans-serif',
    ticks: { show: false },
  };
  const bars = uPlot.paths.bars?.({ size: [0.7, 48], radius: 0.1 });
  return {
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, points: { show: false } },
    padding: [8, 14, 0, 0],
    scales: {
      x: {
        time: false,
        range: (_, first, last) =>
          daily ? [first - DAY / 2, last + DAY / 2] : [Math.min(first, last - 60), last],
      },
      y: { range: (_, __, most) => [0, most > 0 ? most * 1.1 : 1] },
    },
    axes: [
      {
        ...axis,
        size: 26,
        space: 64,
        grid: { show: false },
        incrs: daily ? [1, 2, 7, 14, 30, 90].map((days) => days * DAY) : [15, 30, 60, 120, 300, 600, 1800],
        values: (_, ticks) =>
          ticks.map((time) => (daily ? dayOf(time) : timeOfDay(time).replace(/:00$/, ""))),
      },
      {
        ...axis,
        size: 52,
        space: 28,
        grid: { stroke: color("--line"), width: 1 },
        values: (_, ticks) => ticks.map(format),
      },
    ],
    series: [
      {},
      ...colors.map((name) => ({
        stroke: color(name),
        fill: color(name, daily ? "" : "1f"),
        width: daily ? 0 : 1.5,
        ...(daily && { paths: bars, points: { show: false } }),
        ...(!daily && { points: { show: false, size: 4, filter: isolatedPoints } }),
      })),
    ],
  } satisfies Partial<uPlot.Options>;
}

/** A value between two gaps has no line, so it is drawn as a dot. */
function isolatedPoints(plot: uPlot, series: number): number[] {
  const values = Array.from(plot.data[series] ?? []);
  return values.flatMap((value, at) =>
    value != null && values[at - 1] == null && values[at + 1] == null ? [at] : [],
  );
}
