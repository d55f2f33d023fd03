/** Modal dialogs. A screen opens one by rendering it, and `onClose` tells it to stop. */

import { Dialog as Base } from "@base-ui/react/dialog";
import { useMutation } from "@tanstack/react-query";
import { X } from "lucide-react";
import { type ReactNode, useRef, useState } from "react";
import { Button } from "./Button";
import { Name } from "./Name";
import { Notice } from "./Status";

interface Props {
  title: ReactNode;
  description?: ReactNode;
  onClose: () => void;
  wide?: boolean;
  role?: "dialog" | "alertdialog";
  /** Whether a click beside it leaves it open, because closing would lose something. */
  sticky?: boolean;
  children: ReactNode;
}

export function Dialog({ title, description, onClose, wide, role = "dialog", sticky, children }: Props) {
  return (
    <Base.Root open onOpenChange={onClose} disablePointerDismissal={sticky}>
      <Base.Portal>
        <Base.Backdrop className="backdrop" />
        <Base.Popup className={`dialog ${wide ? "wide" : ""}`} role={role}>
          <div className="dialog-title">
            <Base.Title>{title}</Base.Title>
            {description && <Base.Description className="muted">{description}</Base.Description>}
          </div>
          {children}
          <Base.Close className="button quiet icon-only dialog-close" aria-label="Close">
            <X aria-hidden />
          </Base.Close>
        </Base.Popup>
      </Base.Portal>
    </Base.Root>
  );
}

interface FormProps<T> extends Omit<Props, "children" | "role" | "sticky"> {
  /** The label of the button that submits it. */
  action: string;
  /** Makes it a confirmation, whose focus starts on the harmless button. */
  harmful?: boolean;
  /** `initial` is what the form held when it opened. */
  submit: (form: FormData, initial: FormData) => Promise<T>;
  /** Called after `onClose`. */
  onDone?: (result: T) => void;
  children?: ReactNode;
}

/** Stays open, with all that was typed, until the gateway has accepted it. */
export function FormDialog<T>({ action, harmful, submit, onDone, children, ...dialog }: FormProps<T>) {
  const initial = useRef<FormData>(null);
  const mutation = useMutation({
    mutationFn: (form: FormData) => submit(form, initial.current as FormData),
    onSuccess(result) {
      dialog.onClose();
      onDone?.(result);
    },
  });
  return (
    <Dialog {...dialog} sticky role={harmful ? "alertdialog" : "dialog"}>
      <form
        ref={(form) => {
          if (form) initial.current ??= new FormData(form);
        }}
        className="stack"
        onSubmit={(event) => {
          event.preventDefault();
          mutation.mutate(new FormData(event.currentTarget));
        }}
      >
        {children}
        {mutation.error && (
          <Notice tone="bad" role="alert">
            <Name>{mutation.error.message}</Name>
          </Notice>
        )}
        <div className="dialog-actions">
          <Button onClick={dialog.onClose}>{harmful ? "Go back" : "Cancel"}</Button>
          <Button type="submit" variant={harmful ? "danger" : "primary"} busy={mutation.isPending}>
            {action}
          </Button>
        </div>
      </form>
    </Dialog>
  );
}

/** For a screen that has several dialogs. It renders `dialog`, which is the open one if any. */
export function useDialog() {
  const [dialog, open] = useState<ReactNode>();
  return { dialog, open, close: () => open(undefined) };
}
