import { type ComponentProps, lazy, Suspense } from "react";

const Chart = lazy(() => import("./Chart"));

/** Keeps a chart's place while its library loads, so the rest of the screen need not wait. */
export function LazyChart(props: ComponentProps<typeof Chart>) {
  return (
    <Suspense fallback={<div style={{ height: props.height }} />}>
      <Chart {...props} />
    </Suspense>
  );
}
