import { useMutation } from "@tanstack/react-query";
import { ArrowRightLeft } from "lucide-react";
import { useAccount } from "../../api/account";
import { api } from "../../api/client";
import { useJob } from "../../api/jobs";
import { Button } from "../../ui/Button";
import { notifyError } from "../../ui/Toasts";

/** Shown to an admin while the job runs. */
export function MoveButton({ id }: { id: string }) {
  const { admin } = useAccount();
  const job = useJob(id).data;
  const move = useMutation({
    mutationFn: () => api.POST("/admin/v1/jobs/{id}/move", { params: { path: { id } } }),
    onError: notifyError,
  });
  if (!admin || job?.state !== "running") return null;
  return (
    <Button icon={ArrowRightLeft} busy={move.isPending} onClick={() => move.mutate()}>
      Move to another worker
    </Button>
  );
}
