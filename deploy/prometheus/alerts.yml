# Every gateway reports the whole fleet's gauges, so they are combined with max, not sum.
groups:
  - name: fabric
    rules:
      - alert: FabricGatewayDown
        expr: absent(up{job="fabric-gateway"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers, so the other fleet alerts are blind too.

      - alert: FabricRedisUnreachable
        expr: fabric_redis_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The gateway at {{ $labels.instance }} cannot reach Redis."

      - alert: FabricModelHasNoWorkers
        expr: max by (model) (fabric_queued_jobs) > 0 and max by (model) (fabric_capacity) == 0
        for: 15m  # time to scale from zero
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} jobs wait for {{ $labels.model }}, and no ready worker serves it."

      - alert: FabricQueueIsLong
        expr: max by (model) (fabric_queued_jobs) / (max by (model) (fabric_capacity) > 0) > 4
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has {{ $value | humanize }} jobs waiting for each slot. Add workers."

      - alert: FabricEngineUnhealthy
        expr: max(fabric_workers{state="unhealthy"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} workers have an unhealthy engine. `fabric status` names them."

      - alert: FabricAttemptsFailing
        # A caller's own mistake is "rejected", and does not count.
        expr: >-
          sum by (model) (rate(fabric_jobs_total{job="fabric-worker",outcome=~"failed|denied|crashed|unreachable|interrupted"}[5m]))
          / sum by (model) (rate(fabric_jobs_total{job="fabric-worker"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of attempts at {{ $labels.model }} fail. See the workers' logs."

      - alert: FabricGatewayErrors
        expr: sum(rate(fabric_http_errors_total{status=~"5.."}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Callers keep getting 5xx replies from the gateway.

      - alert: FabricStatusWarns
        expr: max(fabric_warnings) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "`fabric status` warns of Redis's memory or settings, or of jobs that no worker fits."
