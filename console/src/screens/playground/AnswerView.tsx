import { ArrowRight, RotateCw, Wrench } from "lucide-react";
import { Link } from "wouter";

import { type Job, useJob } from "../../api/jobs";
import { jobPath } from "../../lib/address";
import { compact, duration, plural, visible } from "../../lib/format";
import { Button, CopyButton } from "../../ui/Button";
import { Name } from "../../ui/Name";
import { Badge, Notice } from "../../ui/Status";

import { type Answer, type HandOver, isOpen, workersAt } from "./answer";
import { Markdown } from "./Markdown";

export function AnswerView({ answer, onRetry }: { answer: Answer; onRetry?: () => void }) {
  const job = useJob(answer.job).data;

  const open = isOpen(answer);

  function text(field: HandOver["field"]) {
    const marks = answer.handOvers
      .filter((handOver) => handOver.field === field)
      .map((handOver) => ({
        index: handOver.index,
        element: <HandOverMark handOver={handOver} job={job} />,
      }));
    return <Markdown text={answer[field]} marks={marks} growing={open} />;
  }

  return (
    <article className="turn answer" aria-label="Answer" aria-busy={open}>
      <div className="row">
        <strong>
          <Name>{job?.model ?? answer.model}</Name>
        </strong>
        {job?.worker && (
          <span className="muted">
            on <Name>{job.worker}</Name>
          </span>
        )}
        {answer.state === "reconnecting" && <Badge tone="warn">Reconnecting</Badge>}
        {answer.state === "stopped" && <Badge tone="neutral">Stopped</Badge>}
        {answer.finishReason === "length" && <Badge tone="neutral">Reached the token limit</Badge>}
      </div>
      {answer.reasoning && (
        <details className="reasoning" open>
          <summary>Reasoning</summary>
          {text("reasoning")}
        </details>
      )}
      <div className="content">{text("content")}</div>
      {answer.toolCalls.map((call) => (
        <figure className="tool-call" key={call.id}>
          <figcaption className="row">
            <Wrench aria-hidden />
            Calls{" "}
            <strong>
              <Name>{call.name}</Name>
            </strong>
          </figcaption>
          <pre>{call.arguments}</pre>
        </figure>
      ))}
      {open && (answer.firstToken === undefined || job?.state === "queued") && (
        <p className="muted waiting">
          {job?.waiting_for
            ? `Queued, and waiting for ${visible(job.waiting_for)}`
            : "Waiting for the first token"}
        </p>
      )}
      {answer.error && (
        <Notice tone="bad" role="alert">
          <Name>{answer.error}</Name>
        </Notice>
      )}
      <div className="row answer-foot">
        {timings(answer).map((timing) => (
          <span key={timing}>{timing}</span>
        ))}
        {answer.job && <Link to={jobPath(answer.job)}>Timeline</Link>}
        <span>
          {!open && answer.content && <CopyButton text={answer.content} label="Copy the answer" />}
          {!open && onRetry && (
            <Button
              variant="quiet"
              icon={RotateCw}
              aria-label="Ask again"
              title="Ask again"
              onClick={onRetry}
            />
          )}
        </span>
      </div>
    </article>
  );
}

function HandOverMark({ handOver, job }: { handOver: HandOver; job?: Job }) {
  const workers = workersAt(handOver, job);
  return (
    <mark className="hand-over" title={workers && visible(workers.reason)}>
      {workers ? (
        <>
          <span className="sr-only">Handed over from </span>
          <Name>{workers.from}</Name>
          <ArrowRight aria-hidden />
          <span className="sr-only"> to </span>
          <Name>{workers.to}</Name>
        </>
      ) : (
        "Handed over"
      )}
    </mark>
  );
}

function timings({ firstToken, lastToken, usage, toolCalls }: Answer): string[] {
  if (firstToken === undefined || lastToken === undefined) return [];
  const tokens = usage?.completion_tokens ?? 0;
  // Tool calls are held until they are whole, so their pace says nothing.
  const paced = tokens > 1 && lastToken > firstToken && !toolCalls.length;
  return [
    `First token ${duration(firstToken)}`,
    `Total ${duration(lastToken)}`,
    ...(tokens ? [plural(tokens, "token")] : []),
    ...(paced ? [`${compact((tokens - 1) / (lastToken - firstToken))} tokens/s`] : []),
  ];
}
