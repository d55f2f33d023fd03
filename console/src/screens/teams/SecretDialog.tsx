import { createStore } from "../../lib/store";
import { Button } from "../../ui/Button";
import { Code } from "../../ui/Code";
import { Dialog } from "../../ui/Dialog";
import { Name } from "../../ui/Name";

/** A secret that was just made. It is kept above the screens, since signing in with it replaces them. */
export const newSecret = createStore<{ name: string; secret: string } | null>(null);

export function SecretDialog() {
  const made = newSecret.useValue();
  if (!made) return null;
  const close = () => newSecret.set(null);
  return (
    <Dialog
      sticky
      title={
        <>
          The secret of <Name>{made.name}</Name>
        </>
      }
      description="Copy it now. Only its digest is stored, so it cannot be shown again."
      onClose={close}
    >
      <Code label="the secret">{made.secret}</Code>
      <div className="dialog-actions">
        <Button variant="primary" onClick={close}>
          I have saved it
        </Button>
      </div>
    </Dialog>
  );
}
