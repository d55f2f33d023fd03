import { Toast } from "@base-ui/react/toast";
import { CircleAlert, CircleCheck, X } from "lucide-react";
import { visible } from "../lib/format";

const manager = Toast.createToastManager();

export function notify(message: string, type: "success" | "error" = "success"): void {
  manager.add({ title: visible(message), type, timeout: type === "error" ? 12_000 : 5000 });
}

export function notifyError(error: Error): void {
  notify(error.message, "error");
}

export function Toasts() {
  return (
    <Toast.Provider toastManager={manager}>
      <Toast.Portal>
        <Toast.Viewport className="toasts">
          <ToastList />
        </Toast.Viewport>
      </Toast.Portal>
    </Toast.Provider>
  );
}

function ToastList() {
  return Toast.useToastManager().toasts.map((toast) => (
    <Toast.Root key={toast.id} toast={toast} className="toast">
      {toast.type === "error" ? <CircleAlert aria-hidden /> : <CircleCheck aria-hidden />}
      <Toast.Title render={<p />} />
      <Toast.Close className="button quiet icon-only" aria-label="Dismiss" aria-hidden={false}>
        <X aria-hidden />
      </Toast.Close>
    </Toast.Root>
  ));
}
