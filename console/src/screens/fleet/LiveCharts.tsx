import type { Schemas } from "../../api/client";
import { compact, duration, sum } from "../../lib/format";
import { LazyChart } from "../../ui/LazyChart";
import type { Overview } from "./overview";

type Measure = Exclude<keyof Schemas["FleetSample"], "time">;

/** A headline figure is the mean of this many samples, so that it does not jump with each job. */
const RECENT_SAMPLES = 3;
const LEAST_SAMPLES = 12;

const CHARTS: { title: string; format: typeof compact; measures: [Measure, string][] }[] = [
  {
    title: "Requests a second",
    format: compact,
    measures: [
      ["requests", "ended"],
      ["failed", "failed"],
    ],
  },
  {
    title: "Tokens a second",
    format: compact,
    measures: [
      ["output_tokens", "output"],
      ["input_tokens", "input"],
    ],
  },
  {
    title: "Queue",
    format: compact,
    measures: [
      ["queued", "queued"],
      ["running", "running"],
    ],
  },
  {
    title: "Time to first token",
    format: duration,
    measures: [
      ["ttft_p50", "p50"],
      ["ttft_p95", "p95"],
    ],
  },
];

export function LiveCharts({ overview }: { overview: Overview }) {
  // On a fleet that has just begun to work, the time before that would take up most of each chart.
  const firstBusy = overview.samples.findIndex(
    ({ requests, queued, running }) => requests || queued || running,
  );
  const samples = overview.samples.slice(
    Math.max(0, Math.min(firstBusy - 1, overview.samples.length - LEAST_SAMPLES)),
  );

  function now(measure: Measure): number | null {
    if (measure === "queued" || measure === "running")
      return sum(overview.fleet.models, (model) => model[measure]);
    const known = samples.slice(-RECENT_SAMPLES).flatMap((sample) => sample[measure] ?? []);
    if (measure.startsWith("ttft")) return known.at(-1) ?? null; // percentiles have no mean
    return known.length ? sum(known, (value) => value) / known.length : null;
  }

  return (
    <div className="live-charts">
      {CHARTS.map(({ title, format, measures }) => (
        <section className="card live-chart" key={title} aria-label={title}>
          <header>
            <h2>{title}</h2>
            <p className="figure legend">
              {measures.map(([measure, label]) => (
                <span key={measure} className={measure === "failed" ? "failures" : undefined}>
                  {format(now(measure))} <small>{label}</small>
                </span>
              ))}
            </p>
          </header>
          <LazyChart
            label={`${title}, over the last minutes`}
            height={116}
            format={format}
            times={samples.map(({ time }) => time)}
            series={measures.map(([measure, label]) => ({
              label,
              color: measure === "failed" ? "--bad" : undefined,
              values: samples.map((sample) => sample[measure]),
            }))}
          />
        </section>
      ))}
    </div>
  );
}
