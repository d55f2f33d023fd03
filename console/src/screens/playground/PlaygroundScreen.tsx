import "./playground.css";
import { useQuery } from "@tanstack/react-query";
import { ArrowUp, Boxes, CodeXml, MessageSquare, Square, SquarePen } from "lucide-react";
import { type KeyboardEvent, type SubmitEvent, useId, useState } from "react";
import { useAccount } from "../../api/account";
import { POLL_MS } from "../../api/cache";
import { getJson } from "../../api/client";
import { useParam } from "../../lib/address";
import { visible } from "../../lib/format";
import { Button } from "../../ui/Button";
import { Name } from "../../ui/Name";
import { Page } from "../../ui/Page";
import { Empty, Loaded } from "../../ui/States";
import { MoveButton } from "../requests/MoveButton";
import { AnswerView } from "./AnswerView";
import { isOpen } from "./answer";
import { CodeDialog } from "./CodeDialog";
import {
  ask,
  chatRequest,
  clear,
  type Prompt,
  settings,
  stop,
  turns,
  unansweredCall,
  withPrompt,
} from "./conversation";
import { SettingsPanel } from "./SettingsPanel";

export default function PlaygroundScreen() {
  const models = useQuery({
    queryKey: ["usable models"],
    queryFn: async () => (await getJson<{ data: { id: string }[] }>("/v1/models")).data.map(({ id }) => id),
    refetchInterval: ({ state }) => (state.data?.length && !state.error ? false : POLL_MS.list),
  });
  const history = turns.useValue();
  const latest = history.findLast((turn) => turn.role === "assistant");
  const [model, setModel] = useParam("model");
  const chosen = model || latest?.model || models.data?.[0];
  const [draft, setDraft] = useState("");
  const [showsCode, setShowsCode] = useState(false);
  const form = useId();

  /** What Send would ask now or, with nothing typed, what was asked last. */
  function currentRequest(model: string) {
    const asked =
      draft || !latest ? withPrompt(history, draft || "Hello") : history.slice(0, history.indexOf(latest));
    return chatRequest(model, asked, settings.get());
  }

  return (
    <Page
      title="Playground"
      description="Chat with any model through this gateway."
      actions={
        chosen && (
          <>
            <Button icon={CodeXml} onClick={() => setShowsCode(true)}>
              View code
            </Button>
            <Button icon={SquarePen} onClick={clear} busy={!history.length}>
              New chat
            </Button>
          </>
        )
      }
    >
      <Loaded query={models}>
        {(names) =>
          chosen ? (
            <div className="playground">
              <section className="card chat" aria-label="Chat">
                <Transcript model={chosen} />
                <Composer id={form} model={chosen} draft={draft} setDraft={setDraft} />
              </section>
              <SettingsPanel
                form={form}
                models={[...new Set([...names, chosen])]}
                model={chosen}
                onModel={setModel}
              />
            </div>
          ) : (
            <div className="card">
              <Empty icon={Boxes} title="No model to chat with">
                Models appear here once a worker serves one that you may use.
              </Empty>
            </div>
          )
        }
      </Loaded>
      {showsCode && chosen && (
        <CodeDialog request={currentRequest(chosen)} onClose={() => setShowsCode(false)} />
      )}
    </Page>
  );
}

function Transcript({ model }: { model: string }) {
  const history = turns.useValue();
  const { admin } = useAccount();
  if (!history.length) {
    return (
      <Empty icon={MessageSquare} title="Ask anything">
        {admin
          ? "While an answer streams, move it to another worker or kill the one that has it. It goes on, and the hand-over is marked in the text."
          : "The chat stays in this tab. Its tokens count toward your team's usage."}
      </Empty>
    );
  }
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: a keyboard must be able to scroll it
    <div className="transcript" role="log" aria-label="Messages" tabIndex={0}>
      <div>
        {history.map((turn, index) => {
          const key = `${index}`; // turns are only ever added or dropped at the end
          if (turn.role !== "assistant") return <PromptView key={key} prompt={turn} />;
          const retry = () => ask(model, history.slice(0, index));
          return (
            <AnswerView key={key} answer={turn} onRetry={index === history.length - 1 ? retry : undefined} />
          );
        })}
      </div>
    </div>
  );
}

function PromptView({ prompt }: { prompt: Prompt }) {
  return (
    <article className="turn prompt" aria-label={prompt.role === "tool" ? "Tool result" : "Your message"}>
      {prompt.role === "tool" && (
        <small className="muted">
          Result of <Name>{prompt.call.name}</Name>
        </small>
      )}
      <p dir="auto">{prompt.content}</p>
    </article>
  );
}

interface ComposerProps {
  id: string;
  model: string;
  draft: string;
  setDraft: (draft: string) => void;
}

function Composer({ id, model, draft, setDraft }: ComposerProps) {
  const history = turns.useValue();
  const last = history.at(-1);
  const answering = last?.role === "assistant" && isOpen(last);
  const call = unansweredCall(history);
  const label = call ? `Result of ${visible(call.name)}` : "Message";

  function send(event: SubmitEvent) {
    event.preventDefault();
    if (answering || !draft.trim()) return;
    void ask(model, withPrompt(history, draft));
    setDraft("");
  }

  function sendOnEnter(event: KeyboardEvent<HTMLTextAreaElement>) {
    if (event.key !== "Enter" || event.shiftKey || event.nativeEvent.isComposing) return;
    event.preventDefault();
    event.currentTarget.form?.requestSubmit();
  }

  return (
    <form id={id} className="composer" onSubmit={send}>
      <textarea
        dir="auto"
        rows={1}
        aria-label={label}
        placeholder={label}
        value={draft}
        onChange={(event) => setDraft(event.target.value)}
        onKeyDown={sendOnEnter}
      />
      {answering && last.job && <MoveButton id={last.job} />}
      {answering ? (
        <Button key="stop" icon={Square} onClick={stop}>
          Stop
        </Button>
      ) : (
        <Button key="send" type="submit" variant="primary" icon={ArrowUp}>
          Send
        </Button>
      )}
    </form>
  );
}
