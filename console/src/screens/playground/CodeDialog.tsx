import { useState } from "react";
import { useAccount } from "../../api/account";
import { Code } from "../../ui/Code";
import { Dialog } from "../../ui/Dialog";
import { Segments } from "../../ui/Fields";
import { curl, python } from "./snippets";

const LANGUAGES = [
  ["curl", "curl"],
  ["python", "Python"],
] as const;

export function CodeDialog({ request, onClose }: { request: object; onClose: () => void }) {
  const [language, setLanguage] = useState("curl");
  const needsKey = Boolean(useAccount().key);
  return (
    <Dialog
      wide
      title="The same call as code"
      description={needsKey ? "Put your key in FABRIC_API_KEY first." : "Any OpenAI client can make it."}
      onClose={onClose}
    >
      <Segments label="Language" options={LANGUAGES} value={language} onChange={setLanguage} />
      <Code unwrapped label="the code">
        {(language === "curl" ? curl : python)(request, needsKey)}
      </Code>
    </Dialog>
  );
}
