import {
  Activity,
  Boxes,
  ChartColumn,
  KeyRound,
  Layers,
  type LucideIcon,
  MessageSquare,
  ScrollText,
  Server,
  Users,
} from "lucide-react";
import { type ComponentType, lazy } from "react";
import { AuditScreen } from "../screens/audit/AuditScreen";
import { BatchesScreen } from "../screens/batches/BatchesScreen";
import { FleetScreen } from "../screens/fleet/FleetScreen";
import { ModelsScreen } from "../screens/models/ModelsScreen";
import { RequestsScreen } from "../screens/requests/RequestsScreen";
import { KeysScreen } from "../screens/teams/KeysScreen";
import { TenantsScreen } from "../screens/teams/TenantsScreen";
import { UsageScreen } from "../screens/usage/UsageScreen";

// Its Markdown parser is a quarter of all the code.
const PlaygroundScreen = lazy(() => import("../screens/playground/PlaygroundScreen"));

export interface Screen {
  path: string;
  title: string;
  group: string;
  icon: LucideIcon;
  component: ComponentType;
  /** Whether a key that is not an admin's sees it too. */
  forTeams?: boolean;
}

/** In the order of the navigation. */
export const SCREENS: Screen[] = [
  { group: "Observe", path: "/fleet", title: "Fleet", icon: Server, component: FleetScreen },
  {
    group: "Observe",
    path: "/usage",
    title: "Usage",
    icon: ChartColumn,
    component: UsageScreen,
    forTeams: true,
  },
  {
    group: "Observe",
    path: "/requests",
    title: "Requests",
    icon: Activity,
    component: RequestsScreen,
    forTeams: true,
  },
  {
    group: "Run",
    path: "/playground",
    title: "Playground",
    icon: MessageSquare,
    component: PlaygroundScreen,
    forTeams: true,
  },
  {
    group: "Run",
    path: "/batches",
    title: "Batches",
    icon: Layers,
    component: BatchesScreen,
    forTeams: true,
  },
  { group: "Manage", path: "/models", title: "Models", icon: Boxes, component: ModelsScreen },
  { group: "Manage", path: "/tenants", title: "Tenants", icon: Users, component: TenantsScreen },
  { group: "Manage", path: "/keys", title: "Keys", icon: KeyRound, component: KeysScreen },
  { group: "Manage", path: "/audit", title: "Audit log", icon: ScrollText, component: AuditScreen },
];
