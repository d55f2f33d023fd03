/** Small signs of how something stands. */

import { CircleAlert, CircleCheck, Info, TriangleAlert } from "lucide-react";
import type { ReactNode } from "react";

export type Tone = "good" | "warn" | "bad" | "info" | "neutral";

export function Badge({ tone, children }: { tone: Tone; children: ReactNode }) {
  return <span className={`badge ${tone}`}>{children}</span>;
}

const ICONS = { good: CircleCheck, warn: TriangleAlert, bad: CircleAlert, info: Info, neutral: Info };

interface NoticeProps {
  tone: Tone;
  title?: ReactNode;
  role?: "alert" | "status";
  action?: ReactNode;
  children?: ReactNode;
}

export function Notice({ tone, title, role, action, children }: NoticeProps) {
  const Icon = ICONS[tone];
  return (
    <div className={`notice ${tone}`} role={role}>
      <Icon aria-hidden />
      <div className="notice-text">
        {title && <strong>{title}</strong>}
        {children && <div>{children}</div>}
      </div>
      {action}
    </div>
  );
}

/** A share from 0 to 1 as a bar. Its children say the same in words. */
export function Bar({ share, tone = "info", children }: { share: number; tone?: Tone; children: ReactNode }) {
  return (
    <span className="bar">
      <span className={`bar-track ${tone}`} aria-hidden>
        <span style={{ width: `${Math.min(1, share || 0) * 100}%` }} />
      </span>
      <span>{children}</span>
    </span>
  );
}
