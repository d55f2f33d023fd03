import type { ChangeEvent } from "react";
import { Input, Select, TextArea } from "../../ui/Fields";
import { parseTools, type Settings, settings } from "./conversation";

const EXAMPLE_TOOLS = [
  {
    type: "function",
    function: {
      name: "get_weather",
      description: "The weather in a city now",
      parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
    },
  },
];

interface Props {
  /** The id of the form that sends a message, which the browser will not submit while a setting is wrong. */
  form: string;
  models: string[];
  model: string;
  onModel: (model: string) => void;
}

export function SettingsPanel({ form, models, model, onModel }: Props) {
  const values = settings.useValue();
  const toolsProblem = parseTools(values.tools) === null ? "This must be a JSON list of tools." : "";

  function bound(name: keyof Settings) {
    return {
      form,
      value: values[name],
      onChange: (event: ChangeEvent<{ value: string }>) =>
        settings.set({ ...values, [name]: event.target.value }),
    };
  }

  return (
    <section className="card stack chat-settings" aria-label="Settings">
      <Select
        label="Model"
        options={models}
        value={model}
        onChange={(event) => onModel(event.target.value)}
      />
      <TextArea label="System prompt" rows={3} {...bound("system")} />
      <div className="fields">
        <Input
          label="Temperature"
          type="number"
          min={0}
          max={2}
          step="any"
          placeholder="Default"
          {...bound("temperature")}
        />
        <Input label="Max tokens" type="number" min={1} placeholder="Default" {...bound("maxTokens")} />
      </div>
      <TextArea
        label="Tools"
        className="mono"
        wrap="off"
        rows={values.tools ? 10 : 2}
        spellCheck={false}
        aria-invalid={Boolean(toolsProblem)}
        ref={(element) => element?.setCustomValidity(toolsProblem)}
        hint={
          values.tools ? (
            toolsProblem
          ) : (
            <button
              type="button"
              className="link"
              onClick={() => settings.set({ ...values, tools: JSON.stringify(EXAMPLE_TOOLS, null, 2) })}
            >
              Insert an example
            </button>
          )
        }
        {...bound("tools")}
      />
    </section>
  );
}
